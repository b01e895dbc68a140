_target_: toys.ConvNet
