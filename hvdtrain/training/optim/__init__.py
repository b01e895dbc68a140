"""The optimizer, its learning-rate schedule, the loss scale and the EMA."""
