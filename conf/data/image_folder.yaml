# ROOT/train/CLASS/* and ROOT/val/CLASS/*. Validation takes its classes and size from training.
root: ???
train:
  _target_: hvdtrain.recipes.image.ImageFolder
  path: ${data.root}/train
  augment: true
val:
  _target_: hvdtrain.recipes.image.ImageFolder
  path: ${data.root}/val
