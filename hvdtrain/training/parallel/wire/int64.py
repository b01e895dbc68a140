"""train.exact: each microbatch's gradient is rounded to fixed point, and summed as int64."""

import torch
from torch import Tensor

from hvdtrain.training.parallel import fixed_point
from hvdtrain.training.parallel.bucket import Bucket
from hvdtrain.training.parallel.wire.plain import Wire


class Int64Wire(Wire):
    """A bucket's `flat` holds one microbatch at a time, so no two are ever added as floats."""

    def attach(self, buckets: list[Bucket]) -> None:
        super().attach(buckets)
        self._sums = {b.name: torch.zeros_like(b.flat, dtype=torch.int64) for b in buckets}

    def begin(self, microbatches: int, loss_scale: float) -> None:
        # The loss scale is divided out before rounding, so it does not use up int64's range.
        self.remaining_loss_scale, self._microbatches, self._loss_scale = (
            1.0,
            microbatches,
            loss_scale,
        )
        self._started: set[str] = set()

    def end_microbatch(self, bucket: Bucket) -> Tensor:
        total, started = self._sums[bucket.name], bucket.name in self._started
        rounded = torch.empty_like(total) if started else total
        overflowed = fixed_point.to_fixed(
            bucket.gradients(), rounded, self._microbatches, self._loss_scale
        )
        if started:
            total.add_(rounded)
        self._started.add(bucket.name)
        bucket.mark_empty()
        return overflowed

    def encode(self, bucket: Bucket) -> Tensor:
        total = self._sums[bucket.name]
        return total if bucket.name in self._started else total.zero_()

    def decode(self, bucket: Bucket, summed: Tensor) -> None:
        bucket.own.copy_(summed[bucket.share]).mul_(1 / fixed_point.SCALE)
