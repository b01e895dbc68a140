"""Shuffle and sort millions of examples, with the results of numpy's plain forms.

The time goes to cache misses and fresh pages, so arrays are narrow and are worked on in blocks.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]

_BLOCK = 2**15


def blocks(length: int, size: int = _BLOCK) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def narrowest(limit: int) -> type[np.integer[Any]]:
    """Return a type for numbers from 0 to `limit`."""
    return np.uint16 if limit < 2**16 else np.int32 if limit < 2**31 else np.int64


def taken(values: NDArray[Any], order: Integers) -> NDArray[Any]:
    """Return `values[order]`."""
    if not values.flags.c_contiguous:  # `take` would copy it whole for each block
        return values[order]
    result = np.empty((len(order), *values.shape[1:]), values.dtype)
    for block in blocks(len(order)):
        result[block] = values.take(order[block], axis=0)
    return result


def sorted_by(order: NDArray[Any], keys: Integers) -> NDArray[Any]:
    """Return `order[np.argsort(keys[order], kind="stable")]`, for keys from 0 up."""
    keys, kinds = taken(keys, order), int(keys.max(initial=0)) + 1
    if kinds > 2**16 or len(order) <= _BLOCK:
        return order[np.argsort(keys, kind="stable")]
    # A counting sort. `free` is where each key's next example goes.
    keys, result = keys.astype(np.uint16, copy=False), np.empty_like(order)
    totals = sum(np.bincount(keys[block], minlength=kinds) for block in blocks(len(order)))
    free = np.cumsum(totals) - totals
    for block in blocks(len(order)):
        turn = np.argsort(keys[block], kind="stable")
        counts = np.bincount(keys[block], minlength=kinds)
        places = np.repeat(free - (np.cumsum(counts) - counts), counts) + np.arange(len(turn))
        result[places] = order[block][turn]
        free += counts
    return result


def jittered(order: Integers, reach: float, random: np.random.Generator) -> NDArray[np.int64]:
    """Sort `order` by each one's place plus a random number from 0 to `reach`, stably."""
    result, done = np.empty(len(order), np.int64), 0
    places, waiting = np.zeros(0), order[:0]
    for block in blocks(len(order), max(_BLOCK, int(4 * reach))):
        drawn = random.random(block.stop - block.start) * reach + np.arange(block.start, block.stop)
        places, waiting = np.concatenate([places, drawn]), np.concatenate([waiting, order[block]])
        turn = _stable_argsort(places)
        places, waiting = places[turn], waiting[turn]
        # Those that land beyond this block may yet be passed by some of the next.
        ready = places.searchsorted(block.stop) if block.stop < len(order) else len(places)
        result[done : done + ready] = waiting[:ready]
        places, waiting, done = places[ready:], waiting[ready:], done + int(ready)
    return result


def _stable_argsort(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """For values from 0 up, whose bits sort as they do. `sort` is much quicker than `argsort`."""
    # With its index in place of its last bits, a value sorts nearly right, and carries the index.
    mask = (1 << len(values).bit_length()) - 1
    turn = np.sort(values.view(np.int64) & ~mask | np.arange(len(values))) & mask
    return turn[np.argsort(values[turn], kind="stable")]
