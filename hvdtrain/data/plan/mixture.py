"""The plan for several sources, or for one with weights. A block stands in for an epoch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan.draws import Draws, Stretch
from hvdtrain.data.plan.epochs import EpochPlan
from hvdtrain.data.plan.interface import Microbatch
from hvdtrain.data.plan.microbatches import Batcher, Epoch
from hvdtrain.seeding import derive

# A source that is rounded to fewer examples than this would be visibly off its share.
_FEW = 10


def block_counts(shares: Sequence[float], block: int) -> list[int]:
    """Return about `block` examples in that ratio: exactly, where small whole numbers give it."""
    exact = [Fraction(share / min(shares)).limit_denominator(1000) for share in shares]
    whole = [int(each * math.lcm(*(each.denominator for each in exact))) for each in exact]
    if sum(whole) <= max(block // _FEW, min(block, 100)):
        return [round(block / sum(whole)) * each for each in whole]
    return [max(1, round(block * share / sum(shares))) for share in shares]


class MixturePlan(EpochPlan):
    """Each block takes the next `counts[i]` draws of source `i`.

    The examples of all sources are numbered together, in the order of the sources.
    """

    def __init__(
        self,
        sources: Sequence[Draws],
        counts: Sequence[int],
        batch: BatchConfig,
        seed: int,
        epochs: int | None = None,
    ) -> None:
        super().__init__(sum(counts), None, batch, seed, epochs=epochs)
        self.sources, self.counts = sources, counts
        self.has_sizes = any(source.sizes is not None for source in sources)
        self._offsets = [0, *itertools.accumulate(source.length for source in sources)]
        self._origin: tuple[int, Mapping[str, int]] = (0, {})

    def continue_from(self, block: int, drawn: Mapping[str, int]) -> None:
        """Let each source go on from its draws before that block, even at other counts."""
        self._origin = block, drawn
        self.epoch.cache_clear()

    def drawn_before(self, block: int) -> dict[str, int]:
        first, drawn = self._origin if block >= self._origin[0] else (0, {})
        return {
            source.name: drawn.get(source.name, 0) + (block - first) * count
            for source, count in zip(self.sources, self.counts, strict=True)
        }

    def source_of(self, microbatch: Microbatch) -> int:
        return (
            int(np.searchsorted(self._offsets, microbatch.examples[0] % self._offsets[-1], "right"))
            - 1
        )

    def check_fits(self, where: str) -> None:
        for source in self.sources:
            batcher = Batcher(source.length, source.sizes, self.batch, packed=source.packed)
            batcher.check_fits(f"{where}.sources.{source.name}" if source.name else where)

    def hardest(self, epoch: int) -> list[Microbatch]:
        """Return each source's largest microbatch."""
        planned = self.epoch(epoch)
        firsts = planned.order[planned.bounds[:-1]] % self._offsets[-1]
        owners = np.searchsorted(self._offsets, firsts, "right") - 1
        costs = (np.where(owners == n, planned.costs, -1) for n in range(len(self.sources)))
        return [planned[int(each.argmax())] for each in costs]

    def _epoch(self, number: int) -> Epoch:
        random = np.random.default_rng(derive(self.seed, "block", number))
        drawn, parts, times, ends = self.drawn_before(number), [], [], []
        for index, (source, count) in enumerate(zip(self.sources, self.counts, strict=True)):
            done = 0
            for stretch in source.stretches(drawn[source.name], count, self.batch, self.seed):
                parts.append(part := self._cut(index, stretch, number, random))
                # Each source runs through its share at an even pace, from time 0 to time 1.
                turn = random.permutation(len(part)) if self.batch.shuffle else np.arange(len(part))
                times.append((done + (turn + 0.5) / len(part) * len(part.order)) / count)
                done += len(part.order)
                ends.append(done / count)
        return _joined(number, parts, np.concatenate(times), np.unique(ends))

    def _cut(self, index: int, stretch: Stretch, number: int, random: np.random.Generator) -> Epoch:
        source, count = self.sources[index], len(stretch.examples)
        sizes = source.sizes
        if sizes is not None:
            sizes = sizes[stretch.examples] if sizes.strides[0] else sizes[:count]
        cut = Batcher(count, sizes, self.batch, packed=source.packed).cut(number, random)
        examples = self._offsets[index] + stretch.examples + self._offsets[-1] * stretch.copies
        passes = np.full(len(cut), stretch.number)
        return Epoch(
            number, examples[cut.order], cut.bounds, cut.costs, cut.sizes, cut.windows, passes
        )


def _joined(number: int, parts: list[Epoch], times: np.ndarray, ends: np.ndarray) -> Epoch:
    """Steps are shuffled only between two `ends`, so a pass is over before the next begins."""
    order, costs, sizes, passes = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("order", "costs", "sizes", "passes")
    )
    counts = np.concatenate([np.diff(part.bounds) for part in parts])
    turn = np.argsort(times, kind="stable")
    order = order[np.argsort(np.repeat(np.argsort(turn), counts), kind="stable")]
    bounds = np.concatenate([[0], np.cumsum(counts[turn])])
    windows = np.searchsorted(ends, times[turn])
    return Epoch(number, order, bounds, costs[turn], sizes[turn], windows, passes[turn])
