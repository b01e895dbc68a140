"""The fixed subset of a dataset that `train.max_examples` or `eval.max_examples` asks for.

It depends on neither the seed, the epoch nor the ranks, and choosing it takes no permutation of the
whole set.
"""

import logging
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.mixed_source import MixedSource
from hvdtrain.data.plan.interface import Indices
from hvdtrain.data.plan.microbatches import Batcher
from hvdtrain.data.source import Source
from hvdtrain.errors import UsageError
from hvdtrain.files import short_hash
from hvdtrain.text import plural

log = logging.getLogger(__name__)


class SubsetSource(Source):
    """The `chosen` examples of `whole`, numbered from 0. Each keeps its name and its seeds."""

    def __init__(self, whole: Source, chosen: Indices) -> None:
        self._whole, self.chosen = whole, chosen
        self.dataset, self.where, self.length = whole.dataset, whole.where, len(chosen)
        if (sizes := whole.sizes) is not None:
            sizes = sizes[chosen] if sizes.strides[0] else sizes[: self.length]
        self.sizes = sizes

    @property
    def whole(self) -> Source:
        return self._whole

    def number(self, example: int) -> int:
        copy, own = divmod(example, self.length)
        return int(self.chosen[own]) + copy * self._whole.length

    def read(self, index: int) -> Any:
        return self._whole.read(self.number(index))

    def name(self, index: int) -> str:
        return self._whole.name(self.number(index))

    def set_epoch(self, epoch: int, seed: int) -> None:
        self._whole.set_epoch(epoch, seed)

    def fingerprint(self) -> str:
        digest = short_hash(self._whole.fingerprint(), self.chosen.tobytes())[:16]
        return f"{self.length:,} examples, {digest}"

    def shards_in_use(self) -> list[int]:
        return np.unique(self.shards_of(np.arange(self.length))).tolist()

    def shards_of(self, indices: np.ndarray) -> np.ndarray:
        return self._whole.shards_of(self.chosen[indices])

    @cached_property
    def _shard_lengths(self) -> np.ndarray | None:
        return None if self._whole._shard_lengths is None else np.bincount(self._own_shards())

    def _shard_numbers(self, needed: bool) -> np.ndarray | None:
        if self._whole._shard_lengths is None and self._whole._shard_numbers(needed) is None:
            return None
        return self._own_shards()

    def _own_shards(self) -> Indices:
        """Number only the shards in use, or a window could hold little but empty ones."""
        return np.unique(self.shards_of(np.arange(self.length)), return_inverse=True)[1]

    def _weights(self, batch: BatchConfig) -> NDArray[np.float64] | None:
        weights = self._whole._weights(batch)
        return None if weights is None else weights[self.chosen]


class _MixedSubset(MixedSource):
    def __init__(self, whole: MixedSource, sources: dict[str, Source]) -> None:
        super().__init__(whole.dataset, sources, whole.where)
        self._whole = whole

    @property
    def whole(self) -> Source:
        return self._whole

    @property
    def epoch_length(self) -> int:
        return min(super().epoch_length, self.length)

    def number(self, example: int) -> int:
        part, own = self.locate(example)
        first = self._whole._offsets[self._number(example)]
        return first + part.number(own) + example // self.length * self._whole.length


def training_subset(source: Source, most: int | None, batch: BatchConfig) -> Source:
    """Return at most `most` examples. A mixture's sources divide them by their weights."""
    if _keeps_all(source, "train.max_examples", most):
        return source
    assert most
    if not isinstance(source, MixedSource):
        return _for_training(source, most, batch)
    weights, parts = source.dataset.weights, source.parts
    if most < len(parts):
        raise UsageError(
            f"train.max_examples={most} cannot include each of the {len(parts)} sources of "
            f"{source.where}. Set it to {len(parts)} or more, or set a source to null."
        )
    counts = _divided(most, list(weights.values()), [part.length for part in parts])
    subsets = (_for_training(part, count, batch) for part, count in zip(parts, counts, strict=True))
    return _MixedSubset(source, dict(zip(weights, subsets, strict=True)))


def evaluation_subset(source: Source, most: int | None) -> Source:
    """No key of `batch` changes this one, so that all runs with one limit can be compared."""
    if _keeps_all(source, "eval.max_examples", most):
        return source
    assert most
    subset = SubsetSource(source, spread(most, source.length))
    log.info(f"{describe_subset(subset)} (eval.max_examples). The scores are of these alone.")
    return subset


def describe_subset(source: Source) -> str:
    return (
        f"Subset: {source.where} is limited to {source.length:,} of its "
        f"{source.whole.length:,} examples"
    )


def spread(count: int, length: int) -> Indices:
    """Cut range(length) into `count` equal parts, and return a random number from each.

    A fixed stride would find one class only, in a set whose classes take turns.
    """
    width, rest = divmod(length, count)
    steps = np.arange(count + 1)
    edges = steps * width + steps * rest // count
    # Unlike a Generator's methods, these raw bits are the same in every version of numpy.
    bits = (np.random.PCG64(0).random_raw(count) >> np.uint64(1)).astype(np.int64)
    return edges[:-1] + bits % np.diff(edges)


def _keeps_all(source: Source, key: str, most: int | None) -> bool:
    if most and most >= source.length:
        total = plural(source.length, "example")
        log.info(f"{key}={most} leaves nothing out of {source.where}, which has {total}.")
    return not most or most >= source.length


def _for_training(source: Source, count: int, batch: BatchConfig) -> Source:
    if count >= source.length:
        return source
    # `batch.weighted` is false here only to keep its warning for the plan, which gives it once.
    whole = source.draws("subset", replace(batch, weighted=bool(batch.weighted)))
    # The candidates are `order`, or all in their own order. `bounds` cuts them into shards.
    order = whole.by_shard
    bounds = np.array([0, whole.length]) if whole.shard_bounds is None else whole.shard_bounds
    if whole.weights is not None:  # an example of weight 0 would never be drawn
        kept = np.flatnonzero(whole.weights if order is None else whole.weights[order])
        order, bounds = kept if order is None else order[kept], np.searchsorted(kept, bounds)
    count = min(count, int(bounds[-1]))
    if batch.shuffle:
        chosen = _from_few_shards(count, np.unique(bounds), batch.shard_window or 1)
    else:
        chosen = np.arange(count)
    subset = SubsetSource(source, chosen if order is None else np.sort(order[chosen]))
    # Before the plan does, since only here are the examples' own numbers known.
    batcher = Batcher(count, subset.sizes, batch, packed=whole.packed)
    batcher.check_fits(subset.where, subset.chosen)
    how = "spread over the set" if batch.shuffle else "the first ones, as batch.shuffle=false"
    if whole.shard_bounds is not None:
        how = f"from {plural(len(subset.shards_in_use()), 'shard')}, as batch.shard_window is set"
    log.info(f"{describe_subset(subset)} (train.max_examples): {how}.")
    return subset


def _from_few_shards(count: int, bounds: Indices, least: int) -> Indices:
    """Spread `count` examples over `least` shards, or over as many more as they need.

    One example from each of many shards would fetch them all, and leave each window nearly empty.
    """
    lengths = np.diff(bounds)
    wanted = min(max(least, int(count / lengths.mean())), len(lengths))
    while lengths[shards := spread(wanted, len(lengths))].sum() < count:
        wanted = min(wanted + 1 + wanted // 16, len(lengths))
    ends = np.cumsum(lengths[shards])
    positions = spread(count, int(ends[-1]))
    which = np.searchsorted(ends, positions, "right")
    return bounds[shards[which] + 1] - (ends[which] - positions)


def _divided(total: int, weights: list[float], lengths: list[int]) -> list[int]:
    """Divide `total` by those weights, giving each at least 1 and at most its length."""
    shares, most = np.array(weights) / min(weights), np.array(lengths)
    # Bisect for the scale at which the clipped shares add up to the total.
    low, high = 0.0, float(total)
    for _ in range(200):
        scale = (low + high) / 2
        is_short = np.clip(shares * scale, 1, most).sum() < total
        low, high = (scale, high) if is_short else (low, scale)
    exact = np.clip(shares * high, 1, most)
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts.tolist()
