# Each path is a manifest of cuts, or a list of them.
encoding: utf-8
skip_bad: false # leave out utterances that lack audio or a transcript, with a warning
allow_commands: false # run the shell commands that the files name as audio
stored_features: true # false computes them from the audio
train:
  _target_: hvdtrain.recipes.speech.LhotseCuts
  path: ???
  training: true
  units: ${oc.select:model.units,null}
  skip_bad: ${data.skip_bad}
  encoding: ${data.encoding}
  allow_commands: ${data.allow_commands}
  stored_features: ${data.stored_features}
val:
  _target_: hvdtrain.recipes.speech.LhotseCuts
  path: ???
  skip_bad: ${data.skip_bad}
  encoding: ${data.encoding}
  allow_commands: ${data.allow_commands}
  stored_features: ${data.stored_features}
