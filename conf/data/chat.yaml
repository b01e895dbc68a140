# Chats or completions. Needs data.train.path, and data.val.path or data.val=null.
train:
  _target_: hvdtrain.recipes.language.Chat
  path: ???
  tokenizer: ${model.name}
  max_length: 1024
  pack: true
  template: null # a Jinja file or a model's name, if the tokenizer has no chat template
  encoding: utf-8
val:
  _target_: hvdtrain.recipes.language.Chat
  path: ???
  tokenizer: ${data.train.tokenizer}
  max_length: ${data.train.max_length}
  pack: ${data.train.pack}
  template: ${data.train.template}
  encoding: ${data.train.encoding}
