"""Mixed precision, with one loss scale for all ranks."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

_GROW_AFTER = 1000
_LEAST_SCALE, _MOST_SCALE = 2.0**-14, 2.0**24


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype=dtype)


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
