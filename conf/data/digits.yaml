# The 1,797 handwritten digits that come with scikit-learn. It needs no download.
train:
  _target_: hvdtrain.recipes.image.Digits
  split: train
val:
  _target_: hvdtrain.recipes.image.Digits
  split: val
