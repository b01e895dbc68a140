"""sync=fp16: gradients travel in half the bytes.

Each bucket is scaled by a power of two that suited its last sum. If a sum overflows all the
same, all ranks see that, and sum the bucket again in full precision: no step is lost.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hvdtrain.distributed.world import World
from hvdtrain.training.control import Control, Totals
from hvdtrain.training.parallel.bucket import Bucket
from hvdtrain.training.parallel.wire.plain import Wire

# The largest value is scaled to just under 2^10. fp16 runs from 2^-24 to 2^16, which leaves it
# room to grow 64-fold, and 34 binary digits below it.
_TARGET_EXPONENT = 10


class Fp16Wire(Wire):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._scales: dict[str, float] = {}
        self._halves: dict[str, Tensor] = {}

    def send(self, bucket: Bucket) -> None:
        if (scale := self._scales.get(bucket.name)) is None:
            super().send(bucket)  # its size is not known yet
            return
        bucket.zero_unfilled()
        half = self._halves[bucket.name] = torch.empty_like(bucket.flat, dtype=torch.float16)
        torch.mul(bucket.flat, scale, out=half)
        self.start_sum(half, f"{bucket.name}.half")

    def decode(self, control: Control) -> None:
        largest = []
        for bucket in self.buckets:
            if (half := self._halves.pop(bucket.name, None)) is None:
                largest.append(_largest(bucket.flat))
                continue
            sums = half.to(bucket.flat.dtype).div_(self._scales[bucket.name])
            largest.append(_largest(sums))
            # After an overflow the rank's own gradients must stay, for `retry_overflow`.
            torch.where(largest[-1].isfinite(), sums, bucket.flat, out=bucket.flat)
        control.attach("largest", largest)

    def retry_overflow(self, totals: Totals) -> bool:
        retried = False
        for bucket, largest in zip(self.buckets, totals["largest"], strict=True):
            was_half = self._scales.pop(bucket.name, None) is not None
            if was_half and not math.isfinite(largest):
                self.start_sum(bucket.flat, bucket.name)
                self.wait()
                retried, largest = True, _largest(bucket.flat).item()
            if 1e-30 < largest < 1e30:
                self._scales[bucket.name] = 2.0 ** (_TARGET_EXPONENT - math.frexp(largest)[1])
        return retried

    def state_dict(self) -> dict[str, Any]:
        return {"scales": self._scales}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scales = dict(state.get("scales", {}))


def _largest(values: Tensor) -> Tensor:
    low, high = torch.aminmax(values)
    return torch.maximum(-low, high)
