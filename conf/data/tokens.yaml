# Text, or flat files of token ids. Needs data.train.path, and data.val.path or data.val=null.
train:
  _target_: hvdtrain.recipes.language.Tokens
  path: ???
  tokenizer: ${model.name}
  max_length: 1024
  pack: true
  text: text
  documents: lines # what a document is in a plain text file: lines, paragraphs or files
  dtype: null # of a .bin file with no header; by default uint16, or uint32 for a large vocabulary
  encoding: utf-8
val:
  _target_: hvdtrain.recipes.language.Tokens
  path: ???
  tokenizer: ${data.train.tokenizer}
  max_length: ${data.train.max_length}
  pack: ${data.train.pack}
  text: ${data.train.text}
  documents: ${data.train.documents}
  dtype: ${data.train.dtype}
  encoding: ${data.train.encoding}
