"""What an epoch's plan costs, for as many sentence pairs as WMT16 has."""

import time
import tracemalloc

import numpy as np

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


def main(_: object) -> dict[str, list[float]]:
    results = {}
    sizes = lengths(PAIRS).astype(np.float32)
    print(f"An epoch's plan for {PAIRS:,} pairs, in processor time")
    for name, batch in (
        ("128 sentences", BatchConfig(size=128)),
        ("4096 tokens", BatchConfig(max_tokens=4096)),
    ):
        tenth = first_step(sizes[: PAIRS // 10], batch)[0]
        seconds, plan = first_step(sizes, batch)
        resumed = first_step(sizes, batch, plan.steps_until(Position(PER_STEP), 1) - 1)[0]
        padding = 1 - sizes.sum(dtype=np.float64) / plan.epoch(0).costs.sum()
        tracemalloc.start()
        first_step(sizes, batch)
        peak = tracemalloc.get_traced_memory()[1] + sizes.nbytes
        tracemalloc.stop()
        results[name] = [seconds, peak, padding, resumed, tenth]
        print(
            f"  {name}: {seconds:.2f} s, {peak / 1e6:.0f} MB at most, {padding:.1%} padding; "
            f"{resumed:.2f} s to the last step; {seconds / tenth:.1f} times a tenth's time"
        )
    return results
