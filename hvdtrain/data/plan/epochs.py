"""The plan for one dataset, taken an epoch at a time.

It depends on the examples' sizes, the limits, the seed and the epoch, and on nothing else.
"""

import hashlib
import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan.interface import Indices, Microbatch, Position, Sizes, Step
from hvdtrain.data.plan.microbatches import Batcher, Epoch, even_cuts
from hvdtrain.seeding import derive


class EpochPlan:
    """Without `epochs` the plan has no end. `Batcher` describes the other arguments."""

    def __init__(
        self,
        length: int,
        sizes: Sizes | None,
        batch: BatchConfig,
        seed: int,
        shards: Indices | None = None,
        epochs: int | None = None,
        packed: bool = False,
    ) -> None:
        self.length, self.seed, self.batch, self.epochs = length, seed, batch, epochs
        self._batcher = Batcher(length, sizes, batch, shards, packed)
        self.has_sizes = sizes is not None
        # The loader is an epoch ahead of the loop at most.
        self.epoch = lru_cache(maxsize=2)(self._epoch)

    def check_fits(self, where: str) -> None:
        self._batcher.check_fits(where)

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
                microbatches = [epoch[m] for m in members]
                taken = len(epoch) - len(order) + int(edges[index])
                yield Step(microbatches, following if last else after, size, cost, taken)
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
        planned, longest, sizes = self.epoch(epoch), 0, self._batcher.sizes
        is_sorted = self.batch.shuffle and self.batch.by_length is not False
        if sizes is not None and (self._batcher.packed or not is_sorted):
            place = sizes[planned.order, 0].argmax()
            longest = int(np.searchsorted(planned.bounds, place, "right")) - 1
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
            edges = cuts = even_cuts(len(order), per_step)
            if self.batch.shuffle:
                order = random.permutation(order)
                counts = np.diff(cuts)
                groups = windows[order]
                if self.batch.by_length is False:  # steps are drawn at random, and sorted within
                    order = order[np.argsort(groups, kind="stable")]
                    groups = np.repeat(np.arange(len(counts)), counts)
                order = order[np.lexsort((-costs[order], groups))]
                # A step that straddles two windows of shards comes between them.
                places = windows[order[cuts[:-1]]] + windows[order[cuts[1:] - 1]]
                turn = np.argsort(np.lexsort((random.permutation(len(counts)), places)))
                order = order[np.argsort(np.repeat(turn, counts), kind="stable")]
                edges = np.concatenate([[0], np.cumsum(counts[np.argsort(turn)])])
            order = order[edges[taken] :]
        return order, edges

    def _epoch(self, number: int) -> Epoch:
        random = np.random.default_rng(derive(self.seed, "microbatches", number))
        return self._batcher.cut(number, random)
