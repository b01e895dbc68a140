train:
  _target_: toys.Points
