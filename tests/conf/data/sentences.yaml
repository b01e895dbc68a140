train:
  _target_: toys.Sentences
