train:
  _target_: hvdtrain.recipes.image.Digits
  split: train
val:
  _target_: hvdtrain.recipes.image.Digits
  split: val
