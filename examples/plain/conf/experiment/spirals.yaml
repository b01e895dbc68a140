defaults:
  - override /model: spirals
  - override /data: spirals
  - override /optim: adamw
batch: {size: 16, total: 96}
optim: {lr: 0.01, reference_batch: 96}
train: {epochs: 20}
eval: {metric: accuracy}
