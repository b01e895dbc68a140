"""sync=fp16: gradients travel in half the bytes.

Each bucket is scaled by a power of two that suited its last sum. If a sum overflows all the
same, all ranks see that, and sum the bucket again in full precision: no step is lost.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hvdtrain.config.schema import Config
from hvdtrain.distributed.world import World
from hvdtrain.training.parallel.bucket import Bucket
from hvdtrain.training.parallel.interface import Sync

# Where the largest value is put: room to grow 64-fold, and 34 binary digits below.
_AIM = 10


class HalfRing(Sync):
    def __init__(self, world: World, config: Config) -> None:
        super().__init__(world, config)
        self._scales: dict[str, float] = {}
        self._halves: dict[str, Tensor] = {}

    def send(self, bucket: Bucket) -> None:
        if (scale := self._scales.get(bucket.name)) is None:
            bucket.handle = self.world.start_sum(bucket.flat, bucket.name)
            return
        half = self._halves[bucket.name] = torch.empty_like(bucket.flat, dtype=torch.float16)
        torch.mul(bucket.flat, scale, out=half)
        bucket.handle = self.world.start_sum(half, f"{bucket.name}.half")

    def receive(self, buckets: list[Bucket]) -> list[Tensor]:
        largest = []
        for bucket in buckets:
            self.world.wait(bucket.handle)
            if (half := self._halves.pop(bucket.name, None)) is None:
                largest.append(_largest(bucket.flat))
                continue
            sums = half.to(bucket.flat.dtype).div_(self._scales[bucket.name])
            largest.append(_largest(sums))
            # After an overflow the rank's own gradients must stay, for `retry_overflow`.
            torch.where(largest[-1].isfinite(), sums, bucket.flat, out=bucket.flat)
        return largest

    def retry_overflow(self, buckets: list[Bucket], numbers: list[float]) -> bool:
        again = False
        for bucket, largest in zip(buckets, numbers, strict=True):
            was_half = self._scales.pop(bucket.name, None) is not None
            if was_half and not math.isfinite(largest):
                self.world.wait(self.world.start_sum(bucket.flat, bucket.name))
                again, largest = True, _largest(bucket.flat).item()
            if 1e-30 < largest < 1e30:
                self._scales[bucket.name] = 2.0 ** (_AIM - math.frexp(largest)[1])
        return again

    def state_dict(self) -> dict[str, Any]:
        return {"scales": self._scales}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scales = dict(state.get("scales", {}))


def _largest(values: Tensor) -> Tensor:
    low, high = torch.aminmax(values)
    return torch.maximum(-low, high)
