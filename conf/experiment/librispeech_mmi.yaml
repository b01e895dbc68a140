# @package _global_
# snowfall's LF-MMI with a learned bigram. Needs data.root; give model.units.path and model.lm too.
defaults:
  - override /model: tdnn_lstm
  - override /data: librispeech
  - override /optim: adamw

data:
  train:
    path: ${data.root}/train-clean-100
    speeds: [0.9, 1.0, 1.1]
    noise:
      path: null # a folder of noise recordings to mix in, such as MUSAN
batch:
  max_seconds: 400
optim:
  lr: 1.0e-3
  reference_batch: 400
  reference_unit: seconds
  weight_decay: 5.0e-4
  clip_value: 0.16 # the original's 5 applies to a sum over 400 s, or 31 utterances
schedule:
  shape: step
  warmup: 0.05
  warmup_from: null # start from optim.lr before scaling
  milestones: [0.7, 0.8, 0.9]
  factor: 0.8
train:
  epochs: 10
eval:
  metric: wer # on the first validation set, dev-clean
