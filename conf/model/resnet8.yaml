_target_: hvdtrain.recipes.image.ResNet
depth: 8
