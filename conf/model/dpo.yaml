_target_: hvdtrain.recipes.language.DPO
name: ??? # a model's name on the Hugging Face Hub, or a folder
beta: 0.1
lora: null # the settings of peft's LoraConfig
reference: null # once or base; by default base with an adapter, and once without
samples: 0
generation: {max_new_tokens: 256}
