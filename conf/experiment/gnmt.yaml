# @package _global_
# GNMT v2 as in MLPerf. Needs data.root; docs/translation.md shows how to make it.
defaults:
  - override /model: gnmt
  - override /data: wmt16
  - override /optim: adam

model:
  bleu_tokenizer: intl
batch:
  size: 128
optim:
  lr: 2.0e-3
  reference_batch: 1024
  reference_unit: examples
  clip_norm: 5.0
schedule:
  shape: step
  warmup_steps: 200
  warmup_from: 0.01
  warmup_curve: exponential
  milestones: [0.666, 0.7495, 0.833, 0.9165]
  factor: 0.5
train:
  epochs: 8
eval:
  metric: bleu # on the first validation set, newstest2014
  target: 24.0
