# The loaders of the LightningDataModule in data.module._target_, or else those of model.module.
module: ???
train:
  _target_: hvdtrain.recipes.lightning.LightningData
  module: ${oc.select:data.module,${oc.select:model.module,null}}
  split: train
val:
  _target_: hvdtrain.recipes.lightning.LightningData
  module: ${data.train.module}
  split: val
