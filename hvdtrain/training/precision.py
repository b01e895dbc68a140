"""Mixed precision, with one loss scale for all ranks."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, RNNBase
from torch.nn.utils.rnn import PackedSequence

from hvdtrain.data.transfer import map_tensors

_GROW_AFTER = 1000
_LEAST_SCALE, _MOST_SCALE = 2.0**-14, 2.0**24


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if precision in ("fp32", "tf32"):
        return contextlib.nullcontext()
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype=dtype)


def guard_recurrent_layers(model: Module) -> None:
    """Autocast gives cuDNN's RNNs fp16 even when bf16 is asked for, and bf16 has no loss scale."""
    for layer in model.modules():
        if isinstance(layer, RNNBase):
            layer.forward = functools.partial(_outside_bf16, layer, layer.forward)  # type: ignore[method-assign]


def _outside_bf16(layer: RNNBase, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    if not torch.is_autocast_enabled("cuda") or torch.get_autocast_dtype("cuda") != torch.bfloat16:
        return forward(*inputs, **named)
    dtype = next(layer.parameters()).dtype

    def cast(item: Any) -> Any:
        values = item.data if isinstance(item, PackedSequence) else item
        return item.to(dtype) if values.is_floating_point() else item

    inputs, named = map_tensors(cast, (inputs, named))
    with torch.autocast("cuda", enabled=False):
        return forward(*inputs, **named)


@dataclass
class LossScale:
    """fp16's loss scale. It starts low because losses are sums, and stays a power of two.

    torch's GradScaler would fail on a rank that has had no work.
    """

    value: float = 128.0
    good_steps: int = 0

    def after_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps == _GROW_AFTER:
            self.value, self.good_steps = min(self.value * 2, _MOST_SCALE), 0

    def absorb(self) -> bool:
        """Halve the scale after an overflow. Returns False when it can go no lower."""
        if self.value <= _LEAST_SCALE:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True
