"""The plan for one dataset, taken an epoch at a time.

It depends on the examples' sizes, the limits, the seed and the epoch, and on nothing else.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hvdtrain.config.schema import DEFAULT_BATCH_SIZE, BatchConfig
from hvdtrain.data.plan.interface import Microbatch, Position, Step
from hvdtrain.errors import UsageError
from hvdtrain.seeding import derive
from hvdtrain.text import plural, some

Indices = NDArray[np.int64]
Sizes = NDArray[np.float32]

# Lengths within this ratio count as equal, so that microbatches mix anew each epoch.
SIMILAR = 1.03
EVALUATION = -1


@dataclass(frozen=True)
class Epoch:
    """Microbatch `i` is `order[bounds[i]:bounds[i + 1]]`, and `costs[i]` is its padded size.

    `sizes[i]` is its size without padding. `windows[i]` numbers the group of shards that it
    reads from, in the order of reading.
    """

    number: int
    order: Indices
    bounds: Indices
    costs: NDArray[np.float64]
    sizes: NDArray[np.float64]
    windows: Indices

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, index: int) -> Microbatch:
        examples = self.order[self.bounds[index] : self.bounds[index + 1]]
        return Microbatch(self.number, int(index), examples.tolist())


class EpochPlan:
    """`sizes` has a row for each example, or is None. Without `epochs` the plan has no end.

    With each example's shard in `shards`, an epoch shuffles the shards and then takes
    `batch.shard_window` of them at a time.
    """

    def __init__(
        self,
        length: int,
        sizes: Sizes | None,
        batch: BatchConfig,
        seed: int,
        shards: Indices | None = None,
        epochs: int | None = None,
    ) -> None:
        self.epochs = epochs
        self.length, self.seed, self.batch, self.shards = length, seed, batch, shards
        # Seconds are in the first column; tokens are in all of them.
        self.sizes = sizes[:, :1] if sizes is not None and batch.max_seconds else sizes
        self.budget = batch.max_seconds or batch.max_tokens
        unlimited = length if self.budget else DEFAULT_BATCH_SIZE
        self.most = batch.size or max(batch.bucket_sizes, default=unlimited)
        # The loader is an epoch ahead of the loop at most.
        self.epoch = lru_cache(maxsize=2)(self._epoch)

    def check_fits(self, where: str) -> None:
        """Refuse examples that are over the limit by themselves."""
        if not self.budget or self.sizes is None:
            return
        alone = self.sizes.sum(axis=1)
        if len(over := np.flatnonzero(alone > self.budget)):
            key = f"batch.max_{self.batch.unit}"
            raise UsageError(
                f"{where} has {plural(len(over), 'example')} over {key}={self.budget:g} "
                f"(number {some(over)}). Set {key}={math.ceil(alone.max())} or more, "
                "or shorten them."
            )

    def steps(self, position: Position) -> Iterator[Step]:
        while self.epochs is None or position.epoch < self.epochs:
            epoch = self.epoch(position.epoch)
            order, edges = self._grouping(position)
            following = Position(position.per_step, position.epoch + 1)
            sums = [np.add.reduceat(each[order], edges[:-1]) for each in (epoch.sizes, epoch.costs)]
            for index in range(position.step, len(edges) - 1):
                after = Position(position.per_step, position.epoch, index + 1, position.earlier)
                members = order[edges[index] : edges[index + 1]].tolist()
                last = index == len(edges) - 2
                size, cost = float(sums[0][index]), float(sums[1][index])
                yield Step([epoch[m] for m in members], following if last else after, size, cost)
            position = following

    def steps_left(self, position: Position) -> int | None:
        return None if self.epochs is None else self.steps_until(position, self.epochs)

    def digest(self, position: Position) -> str:
        epoch, digest = self.epoch(position.epoch), hashlib.sha256()
        for indices in (epoch.order, epoch.bounds, *self._grouping(position)):
            digest.update(np.ascontiguousarray(indices, np.int64).data)
        return digest.hexdigest()[:16]

    def steps_until(self, position: Position, epochs: int) -> int:
        """Return the steps before `epochs` are done, taking later epochs to be like this one."""
        if position.epoch >= epochs:
            return 0
        whole = math.ceil(len(self.epoch(position.epoch)) / position.per_step)
        in_this = len(self._grouping(position)[1]) - 1 - position.step
        return in_this + whole * (epochs - position.epoch - 1)

    def hardest(self, epoch: int) -> list[Microbatch]:
        """Return the microbatch with the largest padded size, and that with the longest example."""
        planned, longest = self.epoch(epoch), 0
        if self.sizes is not None and not self.batch.shuffle:
            longest = int(np.searchsorted(planned.bounds, self.sizes[:, 0].argmax(), "right")) - 1
        return [planned[number] for number in dict.fromkeys([int(planned.costs.argmax()), longest])]

    def step_costs(self, per_step: int) -> list[NDArray[np.float64]]:
        """Return the microbatches' padded sizes for each step of the first epoch."""
        order, edges = self._grouping(Position(per_step))
        return np.split(self.epoch(0).costs[order], edges[1:-1])

    def _grouping(self, position: Position) -> tuple[Indices, Indices]:
        """Return the epoch's remaining microbatches in step order, and where each step starts."""
        epoch = self.epoch(position.epoch)
        costs, windows = epoch.costs, epoch.windows
        order = np.arange(len(costs))
        # Replay each earlier part of the epoch, dropping the steps that it took. A step holds
        # microbatches of like cost, so that its ranks finish together; then the steps are shuffled.
        for part, (per_step, taken) in enumerate((*position.earlier, (position.per_step, 0))):
            random = np.random.default_rng(derive(self.seed, "steps", position.epoch, part))
            edges = cuts = _even_cuts(len(order), per_step)
            if self.batch.shuffle:
                order = random.permutation(order)
                order = order[np.lexsort((-costs[order], windows[order]))]
                counts = np.diff(cuts)
                # A step that straddles two windows of shards comes between them.
                places = windows[order[cuts[:-1]]] + windows[order[cuts[1:] - 1]]
                turn = np.argsort(np.lexsort((random.permutation(len(counts)), places)))
                order = order[np.argsort(np.repeat(turn, counts), kind="stable")]
                edges = np.concatenate([[0], np.cumsum(counts[np.argsort(turn)])])
            order = order[edges[taken] :]
        return order, edges

    def _epoch(self, number: int) -> Epoch:
        random = np.random.default_rng(derive(self.seed, "microbatches", number))
        fixed = number == EVALUATION or not self.batch.shuffle
        order = np.arange(self.length) if fixed else random.permutation(self.length)
        if self.sizes is not None and (number == EVALUATION or not fixed):
            order = order[np.argsort(_length_keys(self.sizes, random)[order], kind="stable")]
        if self.sizes is not None and not fixed:
            # Where no two lengths are similar, neighbours still trade places.
            typical = (self.budget or math.inf) / max(float(self.sizes.mean(axis=0).sum()), 1e-9)
            places = random.random(self.length) * max(min(typical, self.most) / 4, 3)
            places += np.arange(self.length)
            order = order[np.argsort(places, kind="stable")]
        windows = np.broadcast_to(0, self.length)
        if self.shards is not None and self.batch.shard_window and not fixed:
            turns = random.permutation(self.shards.max() + 1) // self.batch.shard_window
            windows = turns[self.shards]
            order = order[np.argsort(windows[order], kind="stable")]

        sizes = np.ones((self.length, 1), np.float32) if self.sizes is None else self.sizes[order]
        if self.budget or self.batch.bucket_bounds:
            bounds = _budget_cuts(sizes, self.budget or math.inf, self.most, self._caps(sizes))
        else:
            bounds = _even_cuts(self.length, self.most)
        longest = np.maximum.reduceat(sizes, bounds[:-1]).sum(axis=1, dtype=np.float64)
        real = np.add.reduceat(sizes, bounds[:-1]).sum(axis=1, dtype=np.float64)
        costs = longest * np.diff(bounds)
        return Epoch(number, order, bounds, costs, real, windows[order[bounds[:-1]]])

    def _caps(self, sizes: Sizes) -> Indices | None:
        """Return the size of each row's bucket, if there are buckets."""
        if not self.batch.bucket_bounds:
            return None
        bounds = np.array(self.batch.bucket_bounds[:-1], np.float32)
        return np.array(self.batch.bucket_sizes)[np.searchsorted(bounds, sizes[:, 0])]


def _even_cuts(count: int, most: int) -> Indices:
    """Cut `count` things into groups of `most`, with the last two evened out."""
    cuts = np.append(np.arange(0, count, most), count)
    if len(cuts) > 2:
        cuts[-2] = (cuts[-3] + count + 1) // 2
    return cuts


def _length_keys(sizes: Sizes, random: np.random.Generator) -> Indices:
    """Return keys that sort the longest first and keep similar rows together."""
    keys = np.zeros(len(sizes), np.int64)
    for column in sizes.T[:4]:
        # bin = floor(log(length) / log(SIMILAR) + u). The random u moves the edges each epoch.
        bins = np.log(np.maximum(column, 1e-6)) / np.float32(math.log(SIMILAR)) + random.random()
        bins = np.floor(bins).astype(np.int32)
        bins = bins.max() - bins
        width = int(bins.max()) + 1
        # Every other row runs backwards, so a microbatch that spans two rows pads little.
        odd = (np.cumsum(np.bincount(keys) > 0) % 2 == 0)[keys] if keys.max() < 2**24 else False
        keys = keys * width + np.where(odd, width - 1 - bins, bins)
    return keys


def _budget_cuts(sizes: Sizes, budget: float, most: int, caps: Indices | None) -> Indices:
    """Cut rows into the largest groups within `budget`, padded, and within each row's cap."""
    alone = sizes.sum(axis=1)
    counts = np.arange(1, min(most, len(sizes)) + 1)

    def fitting(start: int) -> int:
        # The largest n with n * (sum over columns of the longest in n rows) <= budget.
        room = int(min(most, budget / max(float(alone[start]), 1e-9) + 1))
        if caps is not None:
            least = np.minimum.accumulate(caps[start : start + room])
            room = int((least >= counts[: len(least)]).sum())
        longest = np.maximum.accumulate(sizes[start : start + room]).sum(axis=1)
        return max(1, int(np.searchsorted(longest * counts[: len(longest)], budget, "right")))

    cuts = [0]
    while cuts[-1] < len(sizes):
        cuts.append(cuts[-1] + fitting(cuts[-1]))
    if len(cuts) > 2:
        middles = range((cuts[-3] + cuts[-1] + 1) // 2, cuts[-2])
        cuts[-2] = next((cut for cut in middles if cut + fitting(cut) == cuts[-1]), cuts[-2])
    return np.array(cuts)
