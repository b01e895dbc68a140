"""Add up the values that a task gave to `Task.log`."""

import math
from collections.abc import Collection
from typing import Any

from hvdtrain.errors import UsageError
from hvdtrain.task import Logged

_RESERVED = (
    "step",
    "epoch",
    "loss",
    "lr",
    "grad_norm",
    "examples",
    "time",
    "val",
    "skipped",
    "speed",
)


def as_numbers(logged: Logged, count: Any) -> list[tuple[str, float, float]]:
    """Read one microbatch's values from the device. `count` is its loss's."""
    try:
        numbers = [
            (name, float(total), float(count if n is None else n)) for name, total, n in logged
        ]
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"Task.log takes one number, summed over the batch ({error}). For text or an image, "
            "use Task.log_text or Task.log_image."
        ) from error
    if taken := [name for name, _, _ in numbers if name in _RESERVED]:
        raise UsageError(f"Task.log cannot use the name {taken[0]}, a built-in metric. Rename it.")
    return numbers


def unreserved(values: dict[str, float], taken: Collection[str]) -> dict[str, float]:
    """Another trainer's model cannot be asked to rename its values."""
    return {"module/" * (n in _RESERVED or n in taken) + n: value for n, value in values.items()}


def ratios(by_rank: list[dict[Any, list[tuple[str, float, float]]]]) -> dict[str, float]:
    """Return each name's total over its count, added in the order of the microbatches' numbers."""
    merged = {number: values for theirs in by_rank for number, values in theirs.items()}
    sums: dict[str, list[float]] = {}
    for number in sorted(merged):
        for name, total, count in merged[number]:
            pair = sums.setdefault(name, [0.0, 0.0])
            pair[0], pair[1] = pair[0] + total, pair[1] + count
    return {name: total / count if count else math.nan for name, (total, count) in sums.items()}
