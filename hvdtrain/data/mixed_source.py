"""The sources of a `Mixture`, as one."""

import bisect
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan.mixture import MixturePlan, block_counts
from hvdtrain.data.source import Source
from hvdtrain.files import short_hash
from hvdtrain.mixture import Mixture

log = logging.getLogger(__name__)

# Planning a block takes time and memory, so by default it has no more examples than this.
LARGEST_BLOCK = 10**6


class MixedSource(Source):
    """The examples are numbered through all sources, in the config's order."""

    def __init__(self, mixture: Mixture, sources: dict[str, Source], where: str) -> None:
        self.dataset, self.where, self._sources = mixture, where, sources
        self._offsets = [0, *itertools.accumulate(part.length for part in self.parts)]
        self.length, self.sizes = self._offsets[-1], None

    @property
    def parts(self) -> list[Source]:
        return list(self._sources.values())

    @property
    def epoch_length(self) -> int:
        return self.dataset.block or min(self.length, LARGEST_BLOCK)

    def locate(self, example: int) -> tuple[Source, int]:
        number = self._number(example)
        return self.parts[number], example % self.length - self._offsets[number]

    def siblings(self, example: int) -> range:
        return range(*self._offsets[self._number(example) :][:2])

    def methods(self, name: str) -> list[Callable[..., Any]]:
        return [method for part in self.parts for method in part.methods(name)]

    def size_unit(self, batch: BatchConfig) -> str | None:
        unit, *others = {part.size_unit(batch) for part in self.parts}
        return None if others else unit

    def name(self, index: int) -> str:
        part, own = self.locate(index)
        return f"{part.name(own)} of {part.where.rpartition('.')[2]}"

    def fingerprint(self) -> str:
        parts = [(name, part.fingerprint()) for name, part in self._sources.items()]
        digest = short_hash(parts, self.dataset.weights, self.epoch_length)[:16]
        return f"{self.length:,} examples, {digest}"

    def plan(self, batch: BatchConfig, seed: int, epochs: int | None = None) -> MixturePlan:
        draws, shares = [], []
        for name, part in self._sources.items():
            draws.append(each := part.draws(name, batch))
            # Weights are shares of the limit's unit, so a source of long examples gives fewer.
            mean = 1.0
            if each.sizes is not None and batch.unit != "examples":
                sizes = each.sizes[:, :1] if batch.max_seconds else each.sizes
                rows = sizes.sum(axis=1, dtype=np.float64) if sizes.strides[0] else None
                mean = sizes[0].sum() if rows is None else np.average(rows, weights=each.weights)
            shares.append(self.dataset.weights[name] / max(float(mean), 1e-9))
        counts = block_counts(shares, self.epoch_length)
        listed = "".join(
            f"\n  {each.name}: {count:,} of its {each.length:,} ({count / each.length:.3g} passes)"
            for each, count in zip(draws, counts, strict=True)
        )
        log.info(
            f"Mixture, weighted by {batch.unit}. An epoch is a block of {sum(counts):,} "
            f"examples:{listed}"
        )
        return MixturePlan(draws, counts, batch, seed, epochs)

    def _number(self, example: int) -> int:
        return bisect.bisect_right(self._offsets, example % self.length) - 1
