# @package _global_
# LF-MMI for minutes of telephone speech. Needs data.train.path and data.val.path.
defaults:
  - override /model: tdnn_lstm
  - override /data: kaldi
  - override /optim: adamw

model:
  width: 128
  layers: 2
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
  clip_norm: 20.0
schedule:
  warmup_from: 0.1
train:
  epochs: 10
eval:
  metric: wer
