# @package _global_
defaults:
  - /experiment/imagenet_resnet34@_global_
  - override /model: resnet50
