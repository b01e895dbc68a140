"""Which rank computes which of a step's microbatches. All ranks work it out alike."""

import heapq
from collections import deque

import numpy as np

from hvdtrain.monitor.timings import Column

# The newest step's weight in a rank's running mean of seconds per microbatch.
_SMOOTHING = 0.25


def assign_evenly(count: int, ranks: int) -> list[int]:
    """Return each microbatch's rank. Costs fall along a step, so go 0, 1, 2, 2, 1, 0, 0, ..."""
    there_and_back = [*range(ranks), *reversed(range(ranks))]
    return [there_and_back[slot % (2 * ranks)] for slot in range(count)]


def assign_by_speed(count: int, seconds: list[float]) -> list[int]:
    """Give each rank one, and each of the rest to the rank that would finish it first."""
    owners = list(range(len(seconds)))
    finishes = [(2 * each, rank) for rank, each in enumerate(seconds)]
    heapq.heapify(finishes)
    while len(owners) < count:
        finish, rank = finishes[0]
        heapq.heapreplace(finishes, (finish + seconds[rank], rank))
        owners.append(rank)
    return owners


def busiest_loads(step_costs: list[np.ndarray], ranks: int) -> np.ndarray:
    """Return the cost that falls to the busiest rank in each step, if they are assigned evenly."""
    owners = assign_evenly(max(map(len, step_costs)), ranks)
    return np.array([np.bincount(owners[: len(costs)], costs).max() for costs in step_costs])


class Balancer:
    """With `by_speed`, slower ranks get fewer of a step that has more microbatches than ranks.

    A step is assigned when a loader first asks for it, which is up to `lookahead` microbatches
    early, and not equally early on all ranks. Every rank has work in such a step, so that is at
    most `lookahead` such steps. Speeds therefore wait in a queue one longer than that.
    """

    def __init__(self, ranks: int, by_speed: bool, lookahead: int) -> None:
        self._ranks, self._by_speed = ranks, by_speed
        self._seconds: list[float] | None = None
        self._queue: deque[list[float] | None] = deque([None] * (lookahead + 1))

    def assign(self, count: int) -> list[int]:
        """Return the rank of each microbatch of the next step, which has `count`."""
        seconds = self._queue.popleft() if self._balances(count) else None
        return assign_by_speed(count, seconds) if seconds else assign_evenly(count, self._ranks)

    def record(self, count: int, timings: np.ndarray) -> None:
        """After a step of `count` microbatches, take the timings that came with it."""
        if self._by_speed and (counts := timings[:, Column.MICROBATCHES]).all():
            latest = timings[:, [Column.DATA, Column.FORWARD, Column.BACKWARD]].sum(1) / counts
            mean = np.array(self._seconds or latest)
            self._seconds = (mean + _SMOOTHING * (latest - mean)).tolist()
        if self._balances(count):
            self._queue.append(self._seconds)

    def _balances(self, count: int) -> bool:
        return self._by_speed and count > self._ranks
