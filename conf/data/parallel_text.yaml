# Each path is a TSV or CSV file, or [SOURCE_FILE,TARGET_FILE] aligned by line.
encoding: utf-8
columns: null # of a table: two numbers from 1, or two names from its header
header: null # true or false; by default a row of names such as en, de is one
train:
  _target_: hvdtrain.recipes.translation.ParallelText
  path: ???
  training: true
  pieces: 8000 # of the SentencePiece model that is trained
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
