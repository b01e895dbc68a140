seed: 0
model:
  _target_: hvdtrain.recipes.language.LanguageModel
  name: base
  kind: causal_lm
  lora:
    r: 2
    lora_alpha: 32
    target_modules: all-linear
  samples: 0
  generation:
    max_new_tokens: 256
data:
  train:
    _target_: hvdtrain.recipes.language.Chat
    path: chats.jsonl
    tokenizer: base
    max_length: 1024
    pack: true
    template: null
    encoding: utf-8
  val:
    _target_: hvdtrain.recipes.language.Chat
    path: chats.jsonl
    tokenizer: base
    max_length: 1024
    pack: true
    template: null
    encoding: utf-8
hooks: {}
run: {}
batch:
  size: null
  max_tokens: 64
  max_seconds: null
  bucket_bounds: []
  bucket_sizes: []
  per_rank: null
  per_step: 1
  total: null
  split: 1
  shuffle: true
  weighted: null
  deal: even
  shard_window: null
  keep_on_host: []
optim:
  _target_: torch.optim.AdamW
  lr: 0.01
  scaling: none
  reference_batch: null
  reference_unit: null
  decay_norms_and_biases: true
  clip_norm: 1.0
  clip_value: null
  skip_norm: null
  weight_decay: 0.0
schedule:
  shape: linear
  warmup: 0.03
  warmup_epochs: null
  warmup_steps: null
  warmup_from: 0.001
  warmup_curve: linear
  milestones:
  - 0.5
  - 0.75
  factor: 0.1
  patience: 2
  decay: 0.2
  final: null
  half_life_steps: null
  hold_steps: 0.0
  _target_: null
  interval: step
train:
  epochs: 3
  max_steps: 4
  stop_after: 2
  max_minutes: null
  exact: false
  precision: fp32
  compile: false
  overlap: true
  bucket_mb: null
  shard: none
  shard_within: job
  shard_units: []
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
  every_steps: 2
  metric: loss
  mode: null
  patience: null
  target: null
  rehearse: true
checkpoint:
  every_steps: null
  every_minutes: 15.0
  keep_last: 3
  keep_best: 1
  keep_every: null
  copies: 1
  mirror: null
cluster:
  hosts: null
  gpus: null
  ranks_per_gpu: 1
  device: auto
  threads: null
  interface: null
  ssh_port: null
  env: {}
  scheduler: none
  slurm:
    nodes: 1
    ranks_per_node: 1
    cpus_per_rank: null
    memory_gb_per_rank: null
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
  cache_gb: 50.0
log:
  every_steps: 10
  weight_norm: false
  tensorboard: false
  writers: {}
profile:
  steps: []
  ranks:
  - 0
