# @package _global_
# GNMT for some tens of thousands of short pairs. Needs data.train.path and data.val.path.
defaults:
  - override /model: gnmt
  - override /data: parallel_text
  - override /optim: adam

model:
  width: 192
  layers: 2
  init: small
data:
  train:
    pieces: 4000
batch:
  size: 32
optim:
  lr: 5.0e-3
  reference_batch: 64
  reference_unit: examples
  clip_norm: 5.0
schedule:
  warmup_steps: 100
  warmup_from: 0.1
  final: 0.02
train:
  epochs: 8
eval:
  metric: bleu
