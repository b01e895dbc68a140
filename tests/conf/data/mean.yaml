train:
  _target_: hvdtrain.Mixture
  block: 48
  sources:
    near: {weight: 3, _target_: mixtures.Numbers, count: 50}
    far: {weight: 1, _target_: mixtures.Words, count: 7, centre: 5.0}
val: {_target_: mixtures.Numbers, count: 5}
