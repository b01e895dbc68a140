# @package _global_
# ResNet-20 on 32x32 class folders. Needs data.root; docs/images.md shows how to make it.
defaults:
  - override /model: resnet20
  - override /data: image_folder

batch:
  size: 32
optim:
  lr: 0.1
  reference_batch: 64
  weight_decay: 5.0e-4
  decay_norms_and_biases: false
schedule:
  warmup_epochs: 1
  warmup_from: 0.1
train:
  epochs: 20
eval:
  metric: accuracy
