root: ??? # a folder with the four files below, such as Multi30k's
train:
  _target_: embeddings.Pairs
  queries: ${data.root}/train.en.gz
  answers: ${data.root}/train.de.gz
  tokenizer: ${model.name}
val:
  _target_: embeddings.Pairs
  queries: ${data.root}/val.en.gz
  answers: ${data.root}/val.de.gz
  tokenizer: ${model.name}
