# Muon for the hidden matrices and AdamW for the rest, at one learning rate.
_target_: hvdtrain.Muon
lr: 0.001
weight_decay: 0.01
