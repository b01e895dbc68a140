_target_: hvdtrain.recipes.language.Pretraining
name: ??? # a model on the hub, or a folder, whose config and tokenizer are used
kind: causal_lm
from_config: {} # changes to that config; false continues from the pretrained weights
dropout: 0.0
samples: 0
