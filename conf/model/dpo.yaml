_target_: hvdtrain.recipes.language.DPO
name: ??? # on the hub, or a folder
beta: 0.1
lora: null # the settings of peft's LoraConfig
reference: null # once, or with an adapter base
samples: 0
generation: {max_new_tokens: 256}
