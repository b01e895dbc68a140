# Every key and its default: python -m hvdtrain --help, or docs/configuration.md.
defaults:
  - _self_
  - model: resnet8
  - data: digits
  - optim: sgd
  - sync: ring
  - cluster: local
  - experiment@_global_: null
