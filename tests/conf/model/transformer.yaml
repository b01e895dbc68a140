_target_: transformer.Transformer
