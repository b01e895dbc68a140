_target_: toys.Centre
