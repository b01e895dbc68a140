_target_: hvdtrain.recipes.translation.GNMT
width: 1024
layers: 4
dropout: 0.2
label_smoothing: 0.1
beam: 5
