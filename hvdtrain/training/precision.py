"""Mixed precision in the forward pass."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import LSTM, Module, RNNBase
from torch.nn.utils.rnn import PackedSequence

from hvdtrain.data.transfer import map_tensors


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if precision in ("fp32", "tf32"):
        return contextlib.nullcontext()
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype=dtype)


def guard_recurrent_layers(model: Module) -> None:
    """Keep autocast from handing a recurrent layer to a kernel in the wrong type."""
    for layer in model.modules():
        if isinstance(layer, RNNBase):
            layer.forward = functools.partial(_guarded, layer, layer.forward)  # type: ignore[method-assign]


def _guarded(layer: RNNBase, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    weight = next(layer.parameters())
    kind = weight.device.type
    asked = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if kind == "cuda" and asked == torch.bfloat16:
        # cuDNN would get fp16, and a bf16 run has no loss scale.
        inputs, named = _cast((inputs, named), weight.dtype)
        with torch.autocast(kind, enabled=False):
            return forward(*inputs, **named)
    if kind == "cpu" and asked and isinstance(layer, LSTM):
        # torch chooses oneDNN by the input's type, before autocast makes it one that the CPU lacks.
        inputs, named = _cast((inputs, named), asked)
    return forward(*inputs, **named)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    def cast(item: Any) -> Any:
        data = item.data if isinstance(item, PackedSequence) else item
        return item.to(dtype) if torch.is_tensor(data) and data.is_floating_point() else item

    return map_tensors(cast, values)
