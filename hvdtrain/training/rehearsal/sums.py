"""Tell means from sums: the sum over a batch is the total of the sums over its parts."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hvdtrain.data.loader import in_pieces
from hvdtrain.training.rehearsal.stage import Outcome

MEAN_LOSS = "seems to return a mean, where a sum is due"
_PARTS = 4
# A loss may draw random numbers, so it must look like a mean in nearly all of several trials.
_TRIALS, _MOST_MISSES = 10, 2


def whole_and_parts(examples: list[int]) -> list[list[int]]:
    return [examples, *in_pieces(examples, _PARTS)]


def looks_averaged(whole: float, *parts: float) -> bool:
    """Is `whole` much nearer to the mean of the parts than to their sum? Zeros cannot tell."""
    total = sum(parts)
    if len(parts) < 2 or not total or not math.isfinite(whole + total):
        return False
    if min(parts) < 0 < max(parts):
        return False
    return abs(whole - total / len(parts)) < abs(whole - total) / 3


def averaged_values(
    method: str, run: Callable[[Any, int], Outcome], batches: list[Any], sizes: list[int]
) -> Iterator[str]:
    """Test what `method`, the task's `loss` or `statistics`, gives for `whole_and_parts`."""
    outcomes = functools.cache(lambda trial: [run(batch, trial) for batch in batches])

    def evidence(read: Callable[[Outcome], Any]) -> str | None:
        if not (numbers := _as_a_mean(list(map(read, outcomes(n))) for n in range(_TRIALS))):
            return None
        return (
            f"{sizes[0]} examples give {numbers[0]:.4g} together, but {sum(numbers[1:]):.4g} as "
            f"{len(numbers) - 1} batches"
        )

    whole, is_loss = outcomes(0)[0], method.endswith(".loss")
    for name in whole.values:
        values: list[Any] = [each.values.get(name) for each in outcomes(0)]
        if [len(value) if isinstance(value, np.ndarray) else None for value in values] == sizes:
            yield (
                f"{method} returns {name!r} with a row for each example, but tensors are added "
                "element by element. Return a list (.tolist()): lists are joined."
            )
        counts_batches = name != "loss" and all(np.array_equal(value, 1) for value in values)
        if counts_batches or not (found := evidence(lambda each: each.values.get(name))):  # noqa: B023
            continue
        if is_loss and name == "loss":
            yield (
                f"{method} {MEAN_LOSS}: {found}. The engine divides by the count itself, so "
                "gradients come out too small or wrongly weighted. Use reduction='sum', or "
                "multiply the mean by the count."
            )
        else:
            yield f"{method} seems to return {name!r} as a mean: {found}. Return the batch's sum."
    counts_one = is_loss and sizes[0] > 1 and {each.values["count"] for each in outcomes(0)} == {1}
    if counts_one and not evidence(lambda each: each.values["loss"]):
        yield (
            f"{method} returns a sum with a count of 1 for {sizes[0]} examples, so the gradient "
            "grows with the microbatch's size. Return the number of examples or tokens."
        )
    for name in whole.logged:
        totals, counts = (functools.partial(_logged, name, part) for part in (0, 1))
        if (found := evidence(totals)) and not evidence(counts):
            yield (
                f"self.log({name!r}, ...) seems to get a mean, which is then divided again: "
                f"{found}. Give it the batch's sum, or a count of 1 for a value that is no sum."
            )


def _as_a_mean(trials: Iterator[list[Any]]) -> list[float] | None:
    """Return a trial's whole and parts, if they are means. Stop as soon as that is clear."""
    found, before, misses = None, None, 0
    for numbers in trials:
        if not all(isinstance(each, int | float) for each in numbers):
            return None
        if numbers == before:
            break
        if looks_averaged(*numbers):
            found = numbers
        elif (misses := misses + 1) > _MOST_MISSES or _adds_up(*numbers):
            return None
        before = numbers
    return found


def _adds_up(whole: float, *parts: float) -> bool:
    return math.isclose(whole, sum(parts), rel_tol=1e-2)


def _logged(name: str, part: int, outcome: Outcome) -> float | None:
    return outcome.logged[name][part] if name in outcome.logged else None
