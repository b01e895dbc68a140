"""train.shard: the ranks divide the optimizer's state among them, or the whole model."""
