_target_: hvdtrain.recipes.huggingface.HuggingFace
name: ??? # on the hub, or a folder
kind: causal_lm # masked_lm, seq2seq, classification, or a class of transformers
