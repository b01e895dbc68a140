"""Who computes which of a step's microbatches. All ranks work it out alike."""

import heapq
import itertools
from collections.abc import Callable

import numpy as np

from hvdtrain.data.plan import assign_evenly
from hvdtrain.monitor.timings import Column

_NEW_WEIGHT = 0.25


class Balancer:
    """With `by_speed`, slower ranks get fewer of a step that has more microbatches than ranks.

    Loaders ask up to `reach` microbatches ahead. Every rank has work in such a step, so timings
    can safely decide the one that comes `reach` such steps later, and none before.
    """

    def __init__(self, ranks: int, by_speed: bool, reach: int) -> None:
        self._ranks, self._by_speed, self._delay = ranks, by_speed, reach + 1
        self._paces: np.ndarray | None = None
        self._decided: dict[int, list[float]] = {}

    def note(self, timings: np.ndarray) -> None:
        """Take a step's timings, as they were summed over the ranks."""
        if self._by_speed and (counts := timings[:, Column.MICROBATCHES]).all():
            paces = timings[:, [Column.DATA, Column.FORWARD, Column.BACKWARD]].sum(1) / counts
            before = paces if self._paces is None else self._paces
            self._paces = before + _NEW_WEIGHT * (paces - before)

    def turns(self, deciding: bool) -> Callable[[int], list[int]]:
        """Return a function that gives the owners of each step in turn, from its size.

        The loop has one that is `deciding`, and the loader another.
        """
        numbers = itertools.count()

        def owners(count: int) -> list[int]:
            if not self._by_speed or count <= self._ranks:
                return assign_evenly(count, self._ranks)
            number = next(numbers)
            if deciding and self._paces is not None:
                self._decided[number + self._delay] = self._paces.tolist()
                self._decided.pop(number - 1, None)
            paces = self._decided.get(number)
            return assign_by_speed(count, paces) if paces else assign_evenly(count, self._ranks)

        return owners


def assign_by_speed(count: int, paces: list[float]) -> list[int]:
    """Give each rank one, and each of the rest to the rank that would finish it first."""
    owners = list(range(len(paces)))
    finishes = [(2 * pace, rank) for rank, pace in enumerate(paces)]
    heapq.heapify(finishes)
    while len(owners) < count:
        finish, rank = finishes[0]
        heapq.heapreplace(finishes, (finish + paces[rank], rank))
        owners.append(rank)
    return owners
