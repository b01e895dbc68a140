_target_: mlp.Mlp
width: 128
