# Each path is a folder, a glob or a brace range of Lingvo's feature TFRecords.
encoding: utf-8
skip_bad: false # leave out utterances that lack audio or a transcript, with a warning
train:
  _target_: hvdtrain.recipes.speech.LingvoRecords
  path: ???
  training: true
  units: ${oc.select:model.units,null}
  skip_bad: ${data.skip_bad}
  encoding: ${data.encoding}
val:
  _target_: hvdtrain.recipes.speech.LingvoRecords
  path: ???
  skip_bad: ${data.skip_bad}
  encoding: ${data.encoding}
