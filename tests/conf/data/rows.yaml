train:
  _target_: users.Rows
val: null
