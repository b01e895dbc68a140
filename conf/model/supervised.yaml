# Any nn.Module with a criterion. Needs model.module._target_.
_target_: hvdtrain.recipes.supervised.Supervised
module:
  _target_: ???
criterion:
  _target_: torch.nn.CrossEntropyLoss
