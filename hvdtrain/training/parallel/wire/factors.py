"""A bucket as low-rank factors: two small sums, the second of which depends on the first."""

from collections.abc import Callable

import torch
from torch import Tensor

from hvdtrain.activity import phase
from hvdtrain.distributed.world import World
from hvdtrain.training.control import Control
from hvdtrain.training.parallel.bucket import Bucket, aligned
from hvdtrain.training.parallel.low_rank import LowRank, matrix_shape
from hvdtrain.training.parallel.wire.plain import Wire
from hvdtrain.training.strides import dense_strides


class _Factors:
    """`first` has the count, the gradients that travel whole, and each P. `second` has each Q."""

    def __init__(self, bucket: Bucket, low_ranks: dict[str, LowRank], rank: int) -> None:
        parts = dict(zip(bucket.names, bucket.parts, strict=True))
        self.bucket, self.matrices = bucket, [low_ranks[n] for n in parts if n in low_ranks]
        self._whole = [part for name, part in parts.items() if name not in low_ranks]
        lengths = [1, sum(map(len, self._whole)), *(rank * each.rows for each in self.matrices)]
        self.first, (self._count, self.summed_whole, *lefts) = _packed(bucket.flat, lengths)
        self.second, rights = _packed(bucket.flat, [rank * each.columns for each in self.matrices])
        self._copies = list(self.summed_whole.split(list(map(len, self._whole))))
        for name, *factors in zip((n for n in parts if n in low_ranks), lefts, rights, strict=True):
            low_ranks[name].bind(parts[name], *factors)

    def write_first(self, count: Tensor, weight: float) -> None:
        self.bucket.gradients()
        self._count.copy_(count)
        if self._whole:
            torch._foreach_copy_(self._copies, self._whole)
        for each in self.matrices:
            each.write_left(weight)

    def write_second(self, loss_scale: float) -> None:
        if self._whole:
            torch._foreach_copy_(self._whole, self._copies)
        weight = self._count * loss_scale
        for each in self.matrices:
            each.write_right(weight)


def _packed(like: Tensor, lengths: list[int]) -> tuple[Tensor, list[Tensor]]:
    padded = list(map(aligned, lengths))  # matrix products round by their alignment
    flat = like.new_zeros(sum(padded))
    return flat, [part[:length] for part, length in zip(flat.split(padded), lengths, strict=True)]


class FactorWire(Wire):
    """Until `compress` is called in a step, it is the plain wire.

    `low_ranks` are by name, and outlast their buckets. Nothing in them changes before a `commit`.
    """

    def __init__(self, world: World, rank: int) -> None:
        super().__init__(world)
        self._rank, self.compresses = rank, False
        self.low_ranks: dict[str, LowRank] = {}
        self._firsts: dict[_Factors, object] = {}
        self._seconds: list[object] = []

    def attach(self, buckets: list[Bucket]) -> None:
        super().attach(buckets)
        for name, parameter, _ in (entry for bucket in buckets for entry in bucket.entries()):
            before = self.low_ranks.get(name)
            if before and before.error.stride() == dense_strides(parameter):
                continue
            self.low_ranks.pop(name, None)
            if shape := matrix_shape(parameter, self._rank):
                self.low_ranks[name] = LowRank(name, parameter, shape, self._rank)
                if before:  # a hook has changed the parameter's layout
                    self.low_ranks[name].error.copy_(before.error)
        self._factors = {each.name: _Factors(each, self.low_ranks, self._rank) for each in buckets}

    def begin(self, microbatches: int, loss_scale: float) -> None:
        super().begin(microbatches, loss_scale)
        self.compresses = False

    def compress(self, own_count: Callable[[], Tensor], last_count: float) -> None:
        """The step's count is not known before the first sum, so `last_count` stands in there."""
        self.compresses, self._own_count, self._last_count = True, own_count, last_count

    def send(self, bucket: Bucket) -> None:
        if not self.compresses:
            return super().send(bucket)
        for each in [each for each, handle in self._firsts.items() if self.world.is_done(handle)]:
            self.world.wait(self._firsts.pop(each))
            self._send_second(each)
        factors = self._factors[bucket.name]
        factors.write_first(self._own_count(), self._last_count * self.remaining_loss_scale)
        self._firsts[factors] = self.world.allreduce_async(factors.first, f"{bucket.name}.left")

    def receive(self, control: Control) -> None:
        if not self.compresses:
            return super().receive(control)
        for each in list(self._firsts):
            self.world.wait(self._firsts.pop(each))
            with phase("the gradients' factors", "optimizer"):
                self._send_second(each)
        while self._seconds:
            self.world.wait(self._seconds.pop(0))

    def summed_whole(self) -> Tensor:
        """Return the summed gradients that are too small for factors, in one tensor."""
        return torch.cat([each.summed_whole for each in self._factors.values()])

    def _send_second(self, factors: _Factors) -> None:
        factors.write_second(self.remaining_loss_scale)
        if factors.matrices:
            name = f"{factors.bucket.name}.right"
            self._seconds.append(self.world.allreduce_async(factors.second, name))
