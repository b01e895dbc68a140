# MLPerf's prepared WMT16 English to German files, all in data.root: see docs/translation.md.
root: ???
train:
  _target_: hvdtrain.recipes.translation.ParallelText
  path:
    - ${data.root}/train.tok.clean.bpe.32000.en
    - ${data.root}/train.tok.clean.bpe.32000.de
  training: true
  vocabulary: ${data.root}/vocab.bpe.32000
  language: de
  max_length: 50
val:
  test:
    _target_: hvdtrain.recipes.translation.ParallelText
    path:
      - ${data.root}/newstest2014.tok.bpe.32000.en
      - ${data.root}/newstest2014.de
    raw_target: true
  dev:
    _target_: hvdtrain.recipes.translation.ParallelText
    path:
      - ${data.root}/newstest_dev.tok.clean.bpe.32000.en
      - ${data.root}/newstest_dev.tok.clean.bpe.32000.de
