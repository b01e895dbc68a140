_target_: hvdtrain.recipes.language.Pretraining
name: ??? # gives the config and the tokenizer
kind: causal_lm
from_config: {} # changes to that config; false goes on from the pretrained weights
dropout: 0.0
samples: 0
