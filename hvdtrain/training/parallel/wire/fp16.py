"""sync=fp16: gradients travel in half the bytes.

Each bucket is scaled by a power of two that suited its last sum. If a sum overflows all the
same, all ranks see that, and sum the bucket again in full precision: no step is lost.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hvdtrain.activity import phase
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
        self._largest: list[Tensor] = []

    def encode(self, bucket: Bucket) -> Tensor:
        if (scale := self._scales.get(bucket.name)) is None:
            return bucket.gradients()  # in full, since the size of its values is not known yet
        half = torch.empty_like(bucket.flat, dtype=torch.float16)
        return torch.mul(bucket.gradients(), scale, out=half)

    def receive(self, control: Control) -> None:
        self._largest = []
        super().receive(control)
        control.add_unreduced("largest", self._largest)

    def decode(self, bucket: Bucket, summed: Tensor) -> None:
        if summed is bucket.flat:
            self._largest.append(_largest(summed))
            return
        summed = summed.to(bucket.flat.dtype).div_(self._scales[bucket.name])
        self._largest.append(largest := _largest(summed))
        # After an overflow the rank's own gradients must stay, for `retry_overflow`.
        torch.where(largest.isfinite(), summed, bucket.flat, out=bucket.flat)

    def retry_overflow(self, totals: Totals) -> bool:
        retried = False
        for bucket, largest in zip(self.buckets, totals["largest"], strict=True):
            was_half = self._scales.pop(bucket.name, None) is not None
            if was_half and not math.isfinite(largest):
                with phase("the gradient exchange", "exchange"):
                    self.world.wait(self.world.allreduce_async(bucket.flat, f"{bucket.name}.again"))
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
