train:
  _target_: transformer.Text
val:
  _target_: transformer.Text
  count: 10
