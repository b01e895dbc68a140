defaults:
  - override /model: gan
  - override /optim: adam
phases:
  critic: {loss: critic_loss, params: [critic], optim: {lr: 0.002}}
  generator: {loss: generator_loss, params: [generator], every: 2}
optim: {lr: 0.001, betas: [0.5, 0.9], scaling: none}
schedule: {shape: linear}
batch: {size: 32, total: 64}
train: {epochs: 100}
eval: {metric: frechet, mode: min, every_steps: 230}
checkpoint: {every_steps: 230}
