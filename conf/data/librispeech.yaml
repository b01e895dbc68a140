# LibriSpeech's 960 hours, scored on four sets. data.val.path=DIR replaces all four.
root: ???
encoding: utf-8
skip_bad: false # leave out utterances that lack audio or a transcript, with a warning
train:
  _target_: hvdtrain.recipes.speech.LibriSpeech
  path:
    - ${data.root}/train-clean-100
    - ${data.root}/train-clean-360
    - ${data.root}/train-other-500
  training: true
  units: ${oc.select:model.units,null}
  skip_bad: ${data.skip_bad}
  encoding: ${data.encoding}
val:
  dev_clean:
    _target_: hvdtrain.recipes.speech.LibriSpeech
    path: ${data.root}/dev-clean
    skip_bad: ${data.skip_bad}
    encoding: ${data.encoding}
  dev_other:
    _target_: hvdtrain.recipes.speech.LibriSpeech
    path: ${data.root}/dev-other
    skip_bad: ${data.skip_bad}
    encoding: ${data.encoding}
  test_clean:
    _target_: hvdtrain.recipes.speech.LibriSpeech
    path: ${data.root}/test-clean
    skip_bad: ${data.skip_bad}
    encoding: ${data.encoding}
  test_other:
    _target_: hvdtrain.recipes.speech.LibriSpeech
    path: ${data.root}/test-other
    skip_bad: ${data.skip_bad}
    encoding: ${data.encoding}
