_target_: toys.LanguageModel
