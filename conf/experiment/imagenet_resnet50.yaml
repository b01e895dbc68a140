# @package _global_
# As imagenet_resnet34, with ResNet-50.
defaults:
  - /experiment/imagenet_resnet34@_global_
  - override /model: resnet50
