defaults:
  - override /model: encoder
  - override /data: pairs
  - override /optim: adamw
optim: {lr: 5e-5, reference_batch: 16, clip_norm: 1}
schedule: {shape: linear, warmup: 0.1}
batch: {size: 8, total: 256}
train: {epochs: 1}
eval: {metric: accuracy}
