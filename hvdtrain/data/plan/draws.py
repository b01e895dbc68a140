"""One source's endless order of examples. Any stretch of it is computed without those before."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan.interface import Indices, Sizes
from hvdtrain.seeding import derive

# Up to this length a whole permutation is quicker than the cipher, and better mixed.
_SMALL = 2**16
_ROUNDS = 6


class Stretch(NamedTuple):
    """Draws of one pass and one window. `copies` counts each example's other draws before it."""

    number: int
    examples: Indices
    copies: Indices


@dataclass
class Draws:
    """A pass has `length` draws: each example once, or in proportion to its entry in `weights`.

    Shard `i` has the examples `by_shard[shard_bounds[i]:shard_bounds[i + 1]]`. Without `by_shard`
    they lie in that order already.
    """

    name: str
    length: int
    sizes: Sizes | None = None
    packed: bool = False
    weights: NDArray[np.float64] | None = None
    shard_bounds: Indices | None = None
    by_shard: Indices | None = None

    def __post_init__(self) -> None:
        self._marks = None
        if self.weights is not None:
            ordered = self.weights if self.by_shard is None else self.weights[self.by_shard]
            sums = np.concatenate([[0], np.cumsum(ordered)])
            self._marks = sums / sums[-1] * self.length

    def stretches(self, start: int, count: int, batch: BatchConfig, seed: int) -> Iterator[Stretch]:
        """Yield `count` draws from number `start` on, cut wherever a window or a pass ends."""
        end = start + count
        for number in range(start // self.length, -(-end // self.length)):
            first, last = max(start - number * self.length, 0), end - number * self.length
            key = derive(seed, f"source {self.name}", number)
            yield from self._of_pass(number, first, min(last, self.length), batch, key)

    def _of_pass(
        self, number: int, first: int, last: int, batch: BatchConfig, key: int
    ) -> Iterator[Stretch]:
        # A pass permutes slots. Without weights a slot is an example. With them, example i has the
        # slots from firsts[i] on: its share, rounded up or down (systematic resampling).
        random, firsts = np.random.default_rng(key), None
        bounds = np.array([0, self.length]) if self.shard_bounds is None else self.shard_bounds
        if self._marks is not None:
            firsts = np.ceil(self._marks - random.random()).astype(np.int64)
            bounds = firsts[bounds]
        shards = len(bounds) - 1
        turn = random.permutation(shards) if batch.shuffle else np.arange(shards)
        starts = np.concatenate([[0], np.cumsum(np.diff(bounds)[turn])])
        edges = np.unique(np.append(starts[:: batch.shard_window or shards], self.length))
        for window in range(
            np.searchsorted(edges, first, "right") - 1, np.searchsorted(edges, last)
        ):
            low, high = int(edges[window]), int(edges[window + 1])
            places = np.arange(max(first, low), min(last, high))
            if batch.shuffle:
                places = low + permuted(places - low, high - low, derive(key, "window", window))
            which = np.searchsorted(starts, places, "right") - 1
            examples = slots = bounds[turn[which]] + places - starts[which]
            if firsts is not None:
                examples = np.searchsorted(firsts, slots, "right") - 1
            copies = slots - (examples if firsts is None else firsts[examples])
            yield Stretch(
                number, examples if self.by_shard is None else self.by_shard[examples], copies
            )


def permuted(places: Indices, length: int, key: int) -> Indices:
    """Return what a random permutation of range(length) has at those places."""
    random = np.random.default_rng(key)
    if length <= _SMALL:
        return random.permutation(length)[places]
    # A Feistel cipher permutes the numbers of 2 * half bits. Applying it until a number falls
    # below `length` again permutes those (cycle walking).
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    mask, keys = (np.uint64(1) << half) - np.uint64(1), random.integers(2**63, size=_ROUNDS)
    values, outside = places.astype(np.uint64), np.arange(len(places))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for each in keys.astype(np.uint64):
            mixed = (right + each) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ mixed >> (np.uint64(64) - half)
        values[outside] = left << half | right
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)
