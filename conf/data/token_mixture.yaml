# A weighted mixture of text corpora. Needs data.val.path or data.val=null, and for example
# 'data.train.sources={news:{weight:3,path:news.txt},books:{weight:1,path:books}}'
defaults:
  - tokens
  - _self_

train:
  _target_: hvdtrain.Mixture
  default: hvdtrain.recipes.language.Tokens
  sources: ???
  path: null
