_target_: torch.optim.SGD
lr: 0.04
momentum: 0.9
