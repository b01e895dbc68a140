# ImageNet as TFRecord shards, all in data.root. For folders of JPEGs, use data=image_folder.
defaults:
  - tfrecord
  - _self_

root: ???
classes: 1000
first_label: 1
train:
  path: ${data.root}/train-*
val:
  path: ${data.root}/validation-*
