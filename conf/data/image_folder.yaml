# data.root holds train/CLASS/* and val/CLASS/*. Validation uses training's classes and image size.
root: ???
train:
  _target_: hvdtrain.recipes.image.ImageFolder
  path: ${data.root}/train
  augment: true
val:
  _target_: hvdtrain.recipes.image.ImageFolder
  path: ${data.root}/val
