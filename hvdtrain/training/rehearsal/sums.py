"""Tell means from sums: the sum over a batch is the total of the sums over its parts."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hvdtrain.data.reading import in_pieces
from hvdtrain.training.rehearsal.stage import Outcome

MEAN_LOSS = "seems to return a mean, where a sum is due"
_PARTS = 4
# A loss may draw random numbers, so trials add up evidence until it reaches one of two bounds.
_TRIALS, _FOR_A_SUM, _FOR_A_MEAN = 40, -1.5, 6
_NEARLY_A_SUM = 0.05


def whole_and_parts(examples: list[int]) -> list[list[int]]:
    return [examples, *in_pieces(examples, _PARTS)]


def _looks_averaged(whole: float, *parts: float) -> bool:
    """Is `whole` much nearer to the mean of the parts than to their sum?"""
    total = sum(parts)
    return abs(whole - total / len(parts)) < abs(whole - total) / 3


def averaged_values(
    method: str, run: Callable[[Any, int], Outcome], batches: list[Any], sizes: list[int]
) -> Iterator[str]:
    """Test what `method`, the task's `loss` or `statistics`, gives for `whole_and_parts`."""

    @functools.cache
    def outcomes(trial: int) -> list[Outcome]:
        return [run(batch, n) for n, batch in enumerate(batches, trial * len(batches))]

    def evidence(read: Callable[[Outcome], Any]) -> str | None:
        trials = (list(map(read, outcomes(n))) for n in range(_TRIALS))
        if not (numbers := _as_a_mean(trials, sizes)):
            return None
        return (
            f"{sizes[0]} examples give {numbers[0]:.4g} together, but {sum(numbers[1:]):.4g} as "
            f"{len(numbers) - 1} batches"
        )

    whole, is_loss = outcomes(0)[0], not method.endswith(".statistics")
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
                f"{method} {MEAN_LOSS}: {found}. hvdtrain divides by the count itself, so "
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
                f"{found}. Give it the batch's sum, or a count of 1 for a value that is not a sum."
            )


def _as_a_mean(trials: Iterator[list[Any]], sizes: list[int]) -> list[float] | None:
    """Return a trial's whole and parts, if they are means. Stop as soon as that is clear."""
    found, before, evidence = None, None, 0.0
    for numbers in trials:
        if not all(isinstance(each, int | float) for each in numbers):
            return None
        if numbers == before:  # nothing is random
            return found
        if before is None and _is_exact_mean(numbers[0], numbers[1:], sizes[1:]):
            return numbers
        if (position := _between_sum_and_mean(*numbers)) is None:
            return None
        if before is None and abs(position) < _NEARLY_A_SUM:
            return None
        found, before = numbers if _looks_averaged(*numbers) else found, numbers
        evidence += min(max(position - 0.5, -1), 1)
        # With fewer parts, a sum and a mean lie closer together.
        if not _FOR_A_SUM < evidence < _FOR_A_MEAN * _PARTS / (len(numbers) - 1):
            return found if evidence > 0 else None
    return None


def _is_exact_mean(whole: float, parts: list[float], sizes: list[int]) -> bool:
    """This holds for parts of either sign, such as a critic's."""
    rounding = 1e-4 * sum(map(abs, parts))
    return abs(whole - np.dot(parts, sizes) / sum(sizes)) < rounding < abs(whole - sum(parts)) / 10


def _between_sum_and_mean(whole: float, *parts: float) -> float | None:
    """Return 0 at the parts' sum and 1 at their mean, on a log scale; None if it is no mean."""
    total = sum(parts)
    if len(parts) < 2 or not 0 < whole * total < math.inf or min(parts) < 0 < max(parts):
        return None
    return None if math.isclose(whole, total, rel_tol=1e-3) else math.log(total / whole, len(parts))


def _logged(name: str, part: int, outcome: Outcome) -> float | None:
    return outcome.logged[name][part] if name in outcome.logged else None
