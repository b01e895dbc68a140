seed: 0
model:
  _target_: released.program.Net
data:
  train:
    _target_: released.program.Words
    count: 96
    seed: 1
  val:
    _target_: released.program.Words
    count: 12
    seed: 2
hooks: {}
run:
  dir: ./run
  allow_changes: []
batch:
  size: 8
  max_tokens: null
  max_seconds: null
  bucket_bounds: []
  bucket_sizes: []
  per_rank: null
  per_step: null
  total: null
  deal: even
  shard_window: null
optim:
  _target_: torch.optim.SGD
  lr: 0.04
  scaling: null
  reference_batch: null
  reference_unit: null
  decay_norms_and_biases: true
  clip_norm: null
  clip_value: null
  skip_norm: null
  momentum: 0.9
schedule:
  shape: cosine
  warmup: 0.1
  warmup_epochs: null
  warmup_steps: null
  warmup_from: null
  warmup_curve: linear
  milestones:
  - 0.5
  - 0.75
  factor: 0.1
  final: null
  half_life_steps: null
  hold_steps: 0.0
train:
  epochs: 30
  max_steps: 20
  stop_after: 6
  max_minutes: null
  exact: false
  precision: fp32
  compile: false
  overlap: true
  bucket_mb: null
  init_from: null
  init_new: []
  ema_decay: null
  weight_noise: null
  weight_noise_from: 0.0
  max_bad_steps: 10
sync:
  method: local
  local_steps: 2
  outer_lr: 0.7
  outer_momentum: 0.5
eval:
  every_steps: null
  metric: loss
  mode: null
  patience: null
  target: null
checkpoint:
  every_steps: null
  every_minutes: 15.0
  keep_last: 1
  keep_best: 0
  keep_every: null
cluster:
  hosts: null
  gpus: null
  device: cpu
  threads: 1
  interface: null
  ssh_port: null
  env: {}
  scheduler: none
  slurm:
    nodes: 1
    ranks_per_node: 1
    cpus_per_rank: null
    minutes: null
    warn_seconds: 300
    partition: null
    options: []
  hang_timeout: 300.0
  long_work_timeout: 21600.0
  start_timeout: 600.0
launch:
  max_restarts: 5
  backoff: 10.0
  min_hosts: 1
loader:
  workers: null
  prefetch: 2
  max_unreadable: 0
log:
  every_steps: 1
  weight_norm: false
  tensorboard: false
  writers: {}
profile:
  steps: []
  ranks:
  - 0
