"""Cut one pass over some examples into microbatches."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hvdtrain.config.schema import DEFAULT_BATCH_SIZE, BatchConfig
from hvdtrain.data.plan.interface import EVALUATION, Indices, Microbatch, Sizes
from hvdtrain.data.plan.packing import pack, pack_in_order
from hvdtrain.data.plan.sorting import Integers, blocks, jittered, narrowest, sorted_by, taken
from hvdtrain.errors import UsageError
from hvdtrain.text import plural, some

# Lengths within this ratio count as equal, so that microbatches mix anew each epoch.
SIMILAR = 1.03


@dataclass(frozen=True)
class Epoch:
    """Microbatch `i` is `order[bounds[i]:bounds[i + 1]]`, and `costs[i]` is its padded size.

    `sizes[i]` is its size without padding. Steps take microbatches in the order of `windows`, which
    numbers the groups of shards. In a mixture, `passes[i]` is the pass over its source.
    """

    number: int
    order: Indices
    bounds: Indices
    costs: NDArray[np.float64]
    sizes: NDArray[np.float64]
    windows: Indices
    passes: Indices | None = None

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, index: int) -> Microbatch:
        examples = self.order[self.bounds[index] : self.bounds[index + 1]]
        own = None if self.passes is None else int(self.passes[index])
        return Microbatch(self.number, int(index), examples.tolist(), own)


class Batcher:
    """`sizes` has a row for each example, or is None. `packed` examples are joined, not padded.

    With each example's shard in `shards`, a pass shuffles the shards and then takes
    `batch.shard_window` of them at a time.
    """

    def __init__(
        self,
        length: int,
        sizes: Sizes | None,
        batch: BatchConfig,
        shards: Indices | None = None,
        packed: bool = False,
    ) -> None:
        self.length, self.batch, self.shards, self.packed = length, batch, shards, packed
        # Seconds are in the first column; tokens are in all of them.
        self.sizes = sizes[:, :1] if sizes is not None and batch.max_seconds else sizes
        self.budget = batch.max_seconds or batch.max_tokens
        unlimited = length if self.budget else DEFAULT_BATCH_SIZE
        self.most = batch.size or max(batch.bucket_sizes, default=unlimited)
        # One size for all is a view that takes no memory, and must stay one.
        self.is_uniform = sizes is not None and length > 1 and not sizes.strides[0]

    def check_fits(self, where: str, numbers: Indices | None = None) -> None:
        """Refuse examples that are over the limit by themselves. A subset has `numbers`."""
        if self.packed and self.batch.bucket_bounds:
            raise UsageError(
                f"{where} is packed, not padded, so batch.bucket_bounds has no use. Set it and "
                "batch.bucket_sizes to []."
            )
        if not self.budget or self.sizes is None:
            return
        alone = self.sizes[: 1 if self.is_uniform else None].sum(axis=1)
        if len(over := np.flatnonzero(alone > self.budget)):
            key, count = (
                f"batch.max_{self.batch.unit}",
                self.length if self.is_uniform else len(over),
            )
            over = over if numbers is None else numbers[over]
            which = "" if self.is_uniform else f" (number {some(over)})"
            raise UsageError(
                f"{where} has {plural(count, 'example')} over {key}={self.budget:g}{which}. "
                f"Set {key}={math.ceil(alone.max())} or more, or shorten them."
            )

    def cut(self, number: int, random: np.random.Generator) -> Epoch:
        fixed = number == EVALUATION or not self.batch.shuffle
        may_move = number == EVALUATION or (not fixed and self.batch.by_length is not False)
        if may_move and not (self.sizes is None or self.packed or self.is_uniform):
            order = self._by_length(self.sizes, random, mix=not fixed)
        else:
            order = np.arange(self.length) if fixed else random.permutation(self.length)
        windows = np.broadcast_to(0, self.length)
        if self.shards is not None and self.batch.shard_window:
            count = self.shards.max() + 1
            turns = np.arange(count) if fixed else random.permutation(count)
            windows = (turns // self.batch.shard_window)[self.shards]
            order = sorted_by(order, windows)

        if self.is_uniform and not self.batch.bucket_bounds:
            assert self.sizes is not None
            size = float(self.sizes[0].sum())
            fitting = (self.budget or math.inf) / max(size, 1e-9)
            bounds = even_cuts(self.length, max(1, int(min(self.most, fitting))))
            real = size * np.diff(bounds)
            return Epoch(number, order, bounds, real, real, windows[order[bounds[:-1]]])
        sizes = (
            np.ones((self.length, 1), np.float32)
            if self.sizes is None
            else taken(self.sizes, order)
        )
        if self.packed and self.budget and may_move:
            moved, bounds = self._packs(sizes.sum(axis=1), windows[order])
            order, sizes = order[moved], taken(sizes, moved)
        elif self.packed and self.budget:
            bounds = pack_in_order(sizes.sum(axis=1), self.budget, self.most)
        elif self.budget or self.batch.bucket_bounds:
            bounds = _budget_cuts(sizes, self.budget or math.inf, self.most, self._caps(sizes))
        else:
            bounds = even_cuts(self.length, self.most)
        longest = np.maximum.reduceat(sizes, bounds[:-1]).sum(axis=1, dtype=np.float64)
        real = np.add.reduceat(sizes, bounds[:-1]).sum(axis=1, dtype=np.float64)
        costs = real if self.packed else longest * np.diff(bounds)
        return Epoch(number, order, bounds, costs, real, windows[order[bounds[:-1]]])

    def _by_length(self, sizes: Sizes, random: np.random.Generator, mix: bool) -> Indices:
        order = np.arange(self.length, dtype=narrowest(self.length))
        if mix:
            random.shuffle(order)
        order = sorted_by(order, _length_keys(sizes, random))
        if not mix:
            return order.astype(np.int64)
        # Where no two lengths are similar, neighbours still trade places.
        typical = math.inf
        if self.budget:
            typical = self.budget / max(float(sizes.mean(axis=0).sum()), 1e-9)
        return jittered(order, max(min(typical, self.most) / 4, 3), random)

    def _packs(self, lengths: Sizes, windows: Indices) -> tuple[Indices, Indices]:
        """Pack each window by itself, so that no microbatch needs the shards of two."""
        assert self.budget
        starts = [0, *(np.flatnonzero(np.diff(windows)) + 1).tolist(), self.length]
        orders, bounds = [], [np.zeros(1, np.int64)]
        for start, end in itertools.pairwise(starts):
            order, cuts = pack(lengths[start:end], self.budget, self.most)
            orders.append(start + order)
            bounds.append(start + cuts[1:])
        return np.concatenate(orders), np.concatenate(bounds)

    def _caps(self, sizes: Sizes) -> Indices | None:
        """Return the size of each row's bucket, if there are buckets."""
        if not self.batch.bucket_bounds:
            return None
        bounds = np.array(self.batch.bucket_bounds[:-1], np.float32)
        return np.array(self.batch.bucket_sizes)[np.searchsorted(bounds, sizes[:, 0])]


def even_cuts(count: int, most: int) -> Indices:
    """Cut `count` things into groups of `most`, with the last two evened out."""
    cuts = np.append(np.arange(0, count, most), count)
    if len(cuts) > 2:
        cuts[-2] = (cuts[-3] + count + 1) // 2
    return cuts


def _length_keys(sizes: Sizes, random: np.random.Generator) -> Integers:
    """Return keys that sort the longest first and keep similar rows together."""
    keys: Integers = np.zeros(len(sizes), np.uint16)
    # All of float32 spans under 4,000 bins.
    bins, ratio = np.empty(len(sizes), np.int16), np.float32(math.log(SIMILAR))
    for column in sizes.T[:4]:
        # bin = floor(log(length) / log(SIMILAR) + u). The random u moves the edges each epoch.
        shift, rows = random.random(), int(keys.max()) + 1
        for block in blocks(len(sizes)):
            bins[block] = np.floor(np.log(np.maximum(column[block], 1e-6)) / ratio + shift)
        top = int(bins.max())
        width = top - int(bins.min()) + 1
        # Every other row runs backwards, so a microbatch that spans two rows pads little.
        backwards = _every_other(keys, rows) if rows <= 2**24 else None
        keys = keys.astype(narrowest(rows * width), copy=False)
        for block in blocks(len(sizes)):
            row, place = keys[block].astype(np.int64), top - bins[block]
            if backwards is not None:
                place += backwards[row] * (width - 1 - 2 * place)
            keys[block] = row * width + place
    return keys


def _every_other(keys: Integers, count: int) -> NDArray[np.bool_]:
    """Mark the second, fourth and so on of the keys that occur."""
    occurs = np.zeros(count, bool)
    for block in blocks(len(keys)):
        occurs[keys[block].astype(np.int64)] = True
    return np.cumsum(occurs) % 2 == 0


def _budget_cuts(sizes: Sizes, budget: float, most: int, caps: Indices | None) -> Indices:
    """Cut rows into the largest groups within `budget`, padded, and within each row's cap."""
    alone = sizes.sum(axis=1)
    most = int(min(most, budget / max(float(alone.min()), 1e-9) + 1))
    counts = np.arange(1, min(most, len(sizes)) + 1)

    def fitting(start: int) -> int:
        # The largest n with n * (sum over columns of the longest in n rows) <= budget.
        room = int(min(most, budget / max(float(alone[start]), 1e-9) + 1))
        if caps is not None:
            least = np.minimum.accumulate(caps[start : start + room])
            room = int((least >= counts[: len(least)]).sum())
        longest = np.maximum.accumulate(sizes[start : start + room]).sum(axis=1)
        return max(1, int((longest * counts[: len(longest)]).searchsorted(budget, "right")))

    cuts = [0]
    while cuts[-1] < len(sizes):
        cuts.append(cuts[-1] + fitting(cuts[-1]))
    if len(cuts) > 2:
        middles = range((cuts[-3] + cuts[-1] + 1) // 2, cuts[-2])
        cuts[-2] = next((cut for cut in middles if cut + fitting(cut) == cuts[-1]), cuts[-2])
    return np.array(cuts)
