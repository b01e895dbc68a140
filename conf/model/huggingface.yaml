_target_: hvdtrain.recipes.huggingface.HuggingFace
name: ??? # a model's name on the Hugging Face Hub, or a folder
# Or masked_lm, seq2seq, classification, regression, image_classification, or a class of transformers.
kind: causal_lm
