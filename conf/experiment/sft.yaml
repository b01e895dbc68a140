# @package _global_
# Fine-tune all weights on chats. Needs model.name, data.train.path and data.val.path.
defaults:
  - override /model: language_model
  - override /data: chat
  - override /optim: adamw

batch:
  max_tokens: 2048 # tokens in a microbatch
  total: 16384 # tokens in the global batch; lower both for a small dataset
optim:
  lr: 2.0e-5
  scaling: none
  reference_batch: ${batch.total}
  weight_decay: 0.0
  clip_norm: 1.0
schedule:
  shape: linear
  warmup: 0.03
train:
  epochs: 3
  precision: bf16
