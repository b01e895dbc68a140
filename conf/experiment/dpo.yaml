# @package _global_
# Direct preference optimization. Needs model.name, data.train.path and data.val.path.
defaults:
  - override /model: dpo
  - override /data: preferences
  - override /optim: adamw

batch:
  max_tokens: 2048
  total: 16384
optim:
  lr: 1.0e-6 # with model.lora, try 1e-5
  scaling: none
  reference_batch: ${batch.total}
  weight_decay: 0.0
  clip_norm: 1.0
schedule:
  shape: linear
  warmup: 0.1
train:
  epochs: 1
  # fp32: the loss is a small difference of long sums, which bf16 would blur.
