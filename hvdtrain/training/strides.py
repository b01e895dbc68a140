"""Gradients and optimizer state are laid out like their parameter, which may be channels-last."""

import torch
from torch import Tensor


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides of a tensor without gaps that is laid out in the same order."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor).stride()


def channels_last_format(tensor: Tensor) -> torch.memory_format | None:
    """Go by strides, as convolutions do: a 1x1 or one-channel kernel is contiguous either way."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if layout is None:
        return None
    last, plain = (
        torch.empty(tensor.shape, device="meta", memory_format=each).stride()
        for each in (layout, torch.contiguous_format)
    )
    return layout if tensor.stride() == last != plain else None
