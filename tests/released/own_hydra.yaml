steps: 2
folder: ${hydra:runtime.output_dir}/run
trainer:
  model: {_target_: released.program.Net}
  data:
    train: {_target_: released.program.Words, count: 16, seed: 1}
  optim: adamw
  train:
    max_steps: ${steps}
  run:
    dir: ${folder}
  cluster: {device: cpu, threads: 1}
  log: {tensorboard: false}
