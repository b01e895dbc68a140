"""Fill microbatches to their limit, for examples that are joined and not padded."""

import bisect
import math

import numpy as np

from hvdtrain.data.plan.interface import Indices, Sizes

# How many examples wait to be chosen from. So a microbatch's are near each other in the order.
_WAITING = 4096
# A microbatch with this share of it free counts as full.
_SLACK = 0.01


def pack(lengths: Sizes, budget: float, most: int) -> tuple[Indices, Indices]:
    """Return an order of the examples, and where each microbatch starts in it.

    A microbatch takes examples as they come, and ends with the one that fits its gap best.
    """
    sizes, count = lengths.tolist(), len(lengths)
    waiting = sorted((size, index) for index, size in enumerate(sizes[:_WAITING]))
    is_taken, order, bounds = bytearray(count), list[int](), [0]
    oldest, room = 0, budget

    def longest_within(limit: float) -> int:
        return bisect.bisect_right(waiting, (limit, math.inf)) - 1

    while waiting:
        held = len(order) - bounds[-1]
        if held and (held == most or room < waiting[0][0]):
            bounds.append(len(order))
            held, room = 0, budget
        while is_taken[oldest]:
            oldest += 1
        place = longest_within(room)
        # What no other of its size can join goes first, while short ones are left to go with it.
        is_long = not held and waiting[-1][0] > budget / 2
        if not is_long and (not held or room - waiting[place][0] > _SLACK * budget):
            # A gap is easy to fill if some number of examples of a usual length would fill it.
            low, middle, high = (max(waiting[len(waiting) * n // 4][0], 1) for n in (1, 2, 3))
            gap, shortest = room - sizes[oldest], max(waiting[0][0], 1)
            if not held or 0 < gap <= gap // low * high:
                place = bisect.bisect_left(waiting, (sizes[oldest], oldest))
            elif room >= 2 * shortest:
                parts = max(2, min(round(room / middle), room // shortest))
                place = max(0, longest_within(room / parts))
        size, index = waiting.pop(place)
        is_taken[index], room = True, room - size
        order.append(index)
        if (coming := len(order) + _WAITING - 1) < count:
            bisect.insort(waiting, (sizes[coming], coming))
    return np.array(order, np.int64), np.array([*bounds, count])


def pack_in_order(lengths: Sizes, budget: float, most: int) -> Indices:
    """Return where each microbatch starts, if no example may move."""
    ends, bounds = np.cumsum(lengths, dtype=np.float64), [0]
    while (start := bounds[-1]) < len(lengths):
        fitting = int(np.searchsorted(ends, ends[start] - lengths[start] + budget, "right"))
        bounds.append(min(max(fitting, start + 1), start + most))
    return np.array(bounds)
