# A LightningModule. Needs model.module._target_.
_target_: hvdtrain.recipes.lightning.Lightning
module:
  _target_: ???
