"""A run resumes at its place only while a seed gives the plan that it gave in earlier releases."""

import math

import numpy as np
import pytest

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import EVALUATION, EpochPlan, Position, sorting

# Several of the blocks that sorting works in.
COUNT = 100_003


def digest(columns, longest, batch, epoch=1, count=COUNT, packed=False):
    random = np.random.default_rng(0)
    # Few lengths, so that no processor's logarithm puts one in another bin.
    lengths = np.append(np.geomspace(1, longest, 200).round(), 0).astype(np.float32)
    sizes, shards = random.choice(lengths, (count, columns)), np.arange(count) // 1000
    plan = EpochPlan(count, sizes, BatchConfig(**batch), 7, shards, packed=packed)
    assert plan.epoch(epoch).order.dtype == np.int64
    return plan.digest(Position(6, epoch))


# Recorded from plans that were made by numpy's own stable sorts, on whole arrays.
RECORDED = [
    ("166aba0cf59d407f", (1, 100, {"size": 32})),
    ("03a4e43c44c0ad9f", (2, 100, {"size": 128})),
    ("423aaf876c2cf51c", (2, 100, {"size": 4}, 0, 500)),
    ("7f3e50d7da2552b6", (2, 100, {"size": 128}, EVALUATION)),
    ("d7af85b382384710", (2, 100, {"size": 60_000})),
    ("58af72696b89f351", (2, 100, {"max_tokens": 4096})),
    ("2dce71f03a8a9182", (2, 100, {"max_tokens": 4096, "shard_window": 8})),
    ("15e609a02d5456cc", (2, 100, {"max_seconds": 2000})),
    ("7d4f9d492d6f3cdd", (2, 100, {"size": 64, "by_length": False})),
    ("d3c61a186d63e153", (1, 100, {"bucket_bounds": [20, 100], "bucket_sizes": [256, 64]})),
    ("86e83cc4307b376e", (1, 100, {"max_tokens": 512, "shard_window": 8}, 1, 40_000, True)),
    ("e5449d36798cefaf", (3, 1e4, {"size": 64})),
    ("4ee7589e8fc666fa", (5, 1e9, {"size": 64})),
]


@pytest.mark.parametrize(("recorded", "case"), RECORDED)
def test_a_seed_gives_the_recorded_plan(recorded, case):
    assert digest(*case) == recorded


@pytest.mark.parametrize("kinds", [1, 300, 2**16, 2**16 + 1])
def test_sorting_in_blocks_is_a_stable_sort(kinds):
    random = np.random.default_rng(kinds)
    order, keys = (
        random.permutation(COUNT),
        np.append(random.integers(kinds, size=COUNT), kinds - 1),
    )
    expected = order[np.argsort(keys[order], kind="stable")]
    assert np.array_equal(sorting.sorted_by(order, keys), expected)


class Coarse:
    """Draws numbers that often tie, or differ only in their last bits."""

    def __init__(self):
        self._random = np.random.default_rng(0)

    def random(self, count):
        drawn = self._random.integers(16, size=count, dtype=np.int64)
        return drawn // 4 / 4 + drawn % 4 * math.ldexp(1, -38)


@pytest.mark.parametrize("reach", [3, 8, 17.3, 20_000, 10**6])
@pytest.mark.parametrize("generator", [Coarse, lambda: np.random.default_rng(0)])
def test_jitter_in_blocks_is_one_stable_sort(reach, generator):
    order = np.random.default_rng(1).permutation(COUNT)
    places = generator().random(COUNT) * reach + np.arange(COUNT)
    expected = order[np.argsort(places, kind="stable")]
    assert np.array_equal(sorting.jittered(order, reach, generator()), expected)
