# @package _global_
# Lingvo's Librispeech960Grapheme. Needs data.root, the unpacked LibriSpeech folder.
defaults:
  - override /model: las
  - override /data: librispeech
  - override /optim: adam

data:
  train:
    features:
      style: lingvo
    max_seconds: 17.1
batch:
  bucket_bounds: [6.39, 17.1]
  bucket_sizes: [96, 48]
optim:
  lr: 2.5e-4
  reference_batch: 48 # Lingvo's steps are asynchronous, so each has one GPU's batch
  reference_unit: examples
  eps: 1.0e-6
  weight_decay: 1.0e-6
  clip_norm: 1.0
  skip_norm: 100.0
schedule:
  shape: exponential
  warmup_steps: 10000
  warmup_from: null # start from optim.lr before scaling
  hold_steps: 50000
  half_life_steps: 100000
  final: 0.01
train:
  epochs: 146
  weight_noise: 0.075
  weight_noise_from: 20000
  max_bad_steps: 1000 # large gradients are routine, the more so once the noise starts
eval:
  metric: wer # on the first validation set, dev-clean
log:
  weight_norm: true
