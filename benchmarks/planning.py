"""What an epoch's plan costs, for as many sentence pairs as WMT16 has."""

import time
import tracemalloc
from typing import Any

import numpy as np

from benchmarks.measure import Bench, spread
from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import EpochPlan, Position

PAIRS, PER_STEP = 4_500_000, 24


def lengths(count: int) -> np.ndarray:
    random = np.random.default_rng(0)
    source = random.gamma(3, 9, count)
    return np.column_stack([source, source * random.normal(1.05, 0.2, count)]).round().clip(3, 100)


def first_step(sizes: np.ndarray, batch: BatchConfig, step: int = 0) -> tuple[float, EpochPlan]:
    started = time.process_time()
    plan = EpochPlan(len(sizes), sizes, batch, seed=0)
    next(plan.steps(Position(PER_STEP, 0, step)))
    return time.process_time() - started, plan


def main(bench: Bench) -> Any:
    results: dict[str, dict[str, Any]] = {}
    sizes = lengths(PAIRS).astype(np.float32)
    print(f"An epoch's plan for {PAIRS:,} pairs, in processor time")
    for name, batch in (
        ("128 sentences", BatchConfig(size=128)),
        ("4096 tokens", BatchConfig(max_tokens=4096)),
    ):
        plan = first_step(sizes, batch)[1]
        last, tenths, seconds, resumed = plan.steps_until(Position(PER_STEP), 1) - 1, [], [], []
        for _ in range(bench.repeats):
            # Each tenth in turn, since one alone is too brief to time.
            tenths.append(sum(first_step(part, batch)[0] for part in np.split(sizes, 10)) / 10)
            seconds.append(first_step(sizes, batch)[0])
            resumed.append(first_step(sizes, batch, last)[0])
        ratios = [whole / tenth for whole, tenth in zip(seconds, tenths, strict=True)]
        padding = 1 - sizes.sum(dtype=np.float64) / plan.epoch(0).costs.sum()
        tracemalloc.start()
        first_step(sizes, batch)
        peak = tracemalloc.get_traced_memory()[1] + sizes.nbytes
        tracemalloc.stop()
        results[name] = {"seconds": seconds, "resumed": resumed, "ratios": ratios}
        results[name] |= {"peak_bytes": peak, "padding": padding}
        print(
            f"  {name}: {spread(seconds)} s, {peak / 1e6:.0f} MB at most, {padding:.1%} padding; "
            f"{spread(resumed)} s to the last step; ten times the data takes {spread(ratios, 1)} "
            "times as long"
        )
    return results
