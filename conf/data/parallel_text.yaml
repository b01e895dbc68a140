# Each path is a TSV or CSV file, or [SOURCE_FILE,TARGET_FILE] aligned by line.
encoding: utf-8
columns: null # a table's source and target columns: two names, or two numbers counted from 1
header: null # whether the first row is a header; by default it is if it has names such as en, de
train:
  _target_: hvdtrain.recipes.translation.ParallelText
  path: ???
  training: true
  pieces: 8000 # the vocabulary size of the SentencePiece model that is trained
  vocabulary: null # or a BPE vocabulary, for text that is already split
  max_length: 100
  encoding: ${data.encoding}
  columns: ${data.columns}
  header: ${data.header}
val:
  _target_: hvdtrain.recipes.translation.ParallelText
  path: ???
  encoding: ${data.encoding}
  columns: ${data.columns}
  header: ${data.header}
