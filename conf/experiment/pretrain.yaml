# @package _global_
# A new model shaped like model.name, by default GPT-2. Needs data.train.path and data.val.path.
defaults:
  - override /model: pretraining
  - override /data: tokens
  - override /optim: adamw

model:
  name: openai-community/gpt2
batch:
  max_tokens: 8192
  total: 524288
optim:
  lr: 6.0e-4
  scaling: none
  reference_batch: ${batch.total}
  betas: [0.9, 0.95]
  weight_decay: 0.1
  decay_norms_and_biases: false
  clip_norm: 1.0
schedule:
  shape: cosine
  warmup: 0.02
  final: 0.1
train:
  epochs: 1
  precision: bf16
eval:
  every_steps: 500
