# @package _global_
# As sft, but train only an adapter. model.options.dtype=bfloat16 halves the base's memory.
defaults:
  - /experiment/sft@_global_

model:
  lora:
    r: 16
    lora_alpha: 32
    target_modules: all-linear
optim:
  lr: 2.0e-4
