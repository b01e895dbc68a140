"""Move a batch of any nesting to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor, keeping every container's type."""
    mapped: Any
    if isinstance(value, Tensor | PackedSequence):
        return function(value)
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for name, item in value.items():
            mapped[name] = map_tensors(function, item)
        return mapped
    if isinstance(value, Mapping):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        mapped = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(
                mapped, field.name, map_tensors(function, getattr(value, field.name))
            )
        return mapped
    return function(value) if callable(getattr(value, "to", None)) else value


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return map_tensors(
        lambda item: (
            item.to(device, non_blocking=True) if torch.is_tensor(item) else item.to(device)
        ),
        batch,
    )


def pinned(batch: Any) -> Any:
    return map_tensors(
        lambda item: item.pin_memory() if hasattr(item, "pin_memory") else item, batch
    )
