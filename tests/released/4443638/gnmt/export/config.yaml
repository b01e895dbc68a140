seed: 0
model:
  _target_: hvdtrain.recipes.translation.GNMT
  width: 8
  layers: 2
  dropout: 0
  label_smoothing: 0.1
  beam: 2
  init: small
data:
  encoding: utf-8
  columns: null
  header: null
  train:
    _target_: hvdtrain.recipes.translation.ParallelText
    path: ./train.tsv
    training: true
    pieces: 50
    vocabulary: null
    max_length: 100
    encoding: utf-8
    columns: null
    header: null
  val:
    _target_: hvdtrain.recipes.translation.ParallelText
    path: ./val.tsv
    encoding: utf-8
    columns: null
    header: null
hooks: {}
run: {}
batch:
  size: null
  max_tokens: 200
  max_seconds: null
  bucket_bounds: []
  bucket_sizes: []
  per_rank: null
  per_step: null
  total: null
  deal: even
  shard_window: null
optim:
  _target_: torch.optim.Adam
  lr: 0.05
  scaling: null
  reference_batch: 64.0
  reference_unit: examples
  decay_norms_and_biases: true
  clip_norm: 5.0
  clip_value: null
  skip_norm: null
schedule:
  shape: cosine
  warmup: 0.1
  warmup_epochs: null
  warmup_steps: 5.0
  warmup_from: 0.1
  warmup_curve: linear
  milestones:
  - 0.5
  - 0.75
  factor: 0.1
  final: 0.02
  half_life_steps: null
  hold_steps: 0.0
train:
  epochs: 8
  max_steps: 200
  stop_after: 120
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
  method: ring
  local_steps: 16
  outer_lr: 0.7
  outer_momentum: 0.5
eval:
  every_steps: 125
  metric: bleu
  mode: null
  patience: null
  target: null
checkpoint:
  every_steps: 120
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
  every_steps: 30
  weight_norm: false
  tensorboard: false
  writers: {}
profile:
  steps: []
  ranks:
  - 0
