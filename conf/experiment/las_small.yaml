# @package _global_
# Listen, Attend and Spell for minutes of telephone speech. Needs data.train.path and data.val.path.
defaults:
  - override /model: las
  - override /data: kaldi
  - override /optim: adam

model:
  width: 96
  layers: 2
  channels: 16
  embedding: 32
  attention: 64
  norm_momentum: 0.1
  label_smoothing: 0.05
  init: small
  beam: 4
data:
  train:
    features: {sample_rate: 8000, bins: 40}
    spec_augment: {frequency_masks: 1, frequency_width: 6}
    cache_features: true
batch:
  max_seconds: 10
optim:
  lr: 2.0e-3
  reference_batch: 20
  reference_unit: seconds
  clip_norm: 1.0
schedule:
  warmup_from: 0.1
train:
  epochs: 12
eval:
  metric: wer
log:
  weight_norm: true
