# @package _global_
# As pretrain, with a GPT-2 of 7 million parameters that a CPU can train.
defaults:
  - /experiment/pretrain@_global_

model:
  from_config:
    num_hidden_layers: 4
    hidden_size: 128
    num_attention_heads: 4
data:
  train:
    max_length: 128
batch:
  max_tokens: 512
  total: 2048
optim:
  lr: 3.0e-3
train:
  precision: fp32
eval:
  every_steps: 100
