# Needs data.train.path, and data.val.path or data.val=null: files, folders, globs or brace ranges.
classes: null # a number, or a list of names; by default taken from the training labels
first_label: 0
image_key: image/encoded
label_key: image/class/label
train:
  _target_: hvdtrain.recipes.image.TFRecordImages
  path: ???
  classes: ${data.classes}
  first_label: ${data.first_label}
  image_key: ${data.image_key}
  label_key: ${data.label_key}
  augment: true
val:
  _target_: hvdtrain.recipes.image.TFRecordImages
  path: ???
  first_label: ${data.first_label}
  image_key: ${data.image_key}
  label_key: ${data.label_key}
