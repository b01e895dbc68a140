# Fine-tune a small GPT-2 on a text file. docs/huggingface.md walks through this.
defaults:
  - override /model: huggingface
  - override /data: text
  - override /optim: adamw

model:
  name: distilbert/distilgpt2
data:
  train: {path: train.txt}
  val: {path: val.txt}
batch:
  size: 8
optim:
  lr: 1.0e-4
  clip_norm: 1.0
train:
  epochs: 1
checkpoint:
  keep_last: 1
