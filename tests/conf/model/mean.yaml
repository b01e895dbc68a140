_target_: mixtures.Mean
