"""Gradients and optimizer state are laid out like their parameter, which may be channels-last."""

import torch
from torch import Tensor


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides of a tensor without gaps that is laid out in the same order."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor).stride()
