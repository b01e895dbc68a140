train:
  _target_: toys.Pictures
val:
  _target_: toys.Pictures
  count: 11
  augment: false
