seed: 0
model:
  _target_: hvdtrain.recipes.speech.ListenAttendSpell
  units:
    kind: graphemes
    max_length: 620
  width: 6
  layers: 2
  beam: 2
  channels: 2
  embedding: 4
  attention: 4
  norm_momentum: 0.1
  label_smoothing: 0.05
  init: small
data:
  encoding: utf-8
  skip_bad: false
  allow_commands: false
  train:
    _target_: hvdtrain.recipes.speech.KaldiFolder
    path: ./train
    training: true
    units:
      kind: graphemes
      max_length: 620
    skip_bad: false
    encoding: utf-8
    allow_commands: false
    features:
      sample_rate: 8000
      bins: 12
    spec_augment:
      frequency_masks: 1
      frequency_width: 2
    cache_features: true
  val:
    _target_: hvdtrain.recipes.speech.KaldiFolder
    path: ./val
    skip_bad: false
    encoding: utf-8
    allow_commands: false
hooks: {}
run:
  dir: ./run
  allow_changes: []
batch:
  size: null
  max_tokens: null
  max_seconds: 4.0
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
  reference_batch: 20.0
  reference_unit: seconds
  decay_norms_and_biases: true
  clip_norm: 1.0
  clip_value: null
  skip_norm: null
schedule:
  shape: cosine
  warmup: 0.1
  warmup_epochs: null
  warmup_steps: null
  warmup_from: 0.1
  warmup_curve: linear
  milestones:
  - 0.5
  - 0.75
  factor: 0.1
  final: null
  half_life_steps: null
  hold_steps: 0.0
train:
  epochs: 12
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
  metric: wer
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
  weight_norm: true
  tensorboard: false
  writers: {}
profile:
  steps: []
  ranks:
  - 0
