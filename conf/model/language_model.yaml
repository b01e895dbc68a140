_target_: hvdtrain.recipes.language.LanguageModel
name: ??? # a model's name on the Hugging Face Hub, or a folder
kind: causal_lm
lora: null # the settings of peft's LoraConfig
samples: 0 # answers that each evaluation generates, in RUN/eval/samples.txt
generation: {max_new_tokens: 256}
