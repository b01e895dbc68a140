# Text for model=huggingface. Needs data.train.path, and data.val.path or data.val=null.
train:
  _target_: hvdtrain.recipes.huggingface.Text
  path: ???
  tokenizer: ${model.name}
  kind: ${model.kind}
  text: text
  target: null
  max_length: 512
  encoding: utf-8
val:
  _target_: hvdtrain.recipes.huggingface.Text
  path: ???
  tokenizer: ${data.train.tokenizer}
  kind: ${data.train.kind}
  text: ${data.train.text}
  target: ${data.train.target}
  max_length: ${data.train.max_length}
  encoding: ${data.train.encoding}
