# @package _global_
# The large-batch recipe of Goyal et al. 2017. Needs data.root: see docs/images.md.
defaults:
  - override /model: resnet34
  - override /data: imagenet

data:
  train: {image_size: 224, channels: 3, as_bytes: true}
  val: {as_bytes: true}
batch:
  size: 32
optim:
  lr: 0.1
  reference_batch: 256
  nesterov: true
  weight_decay: 1.0e-4
  decay_norms_and_biases: false
schedule:
  shape: step
  warmup_epochs: 5
  warmup_from: null # start from optim.lr before scaling
  milestones: [0.3333333333, 0.6666666666, 0.8888888888] # epochs 30, 60 and 80
train:
  epochs: 90
eval:
  metric: accuracy
