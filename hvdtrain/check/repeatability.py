"""Short runs must agree: twice in a row, across a resume, and in any order of microbatches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.text import some

STEPS = 4


@dataclass
class Trace:
    """What a short run did. `numbers` are its layers' and hooks' plain attributes at its end."""

    losses: dict[int, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)


# Takes a run's name, the step to stop after, and whether to reverse each step's microbatches.
Trial = Callable[[str, int, bool], Trace]


def irreproducible(trial: Trial, unbroken: Trace, tolerance: float) -> Iterator[str]:
    def differs(other: Trace, at_end: bool = True) -> str | None:
        for step, loss in other.losses.items():
            if not _close(loss, unbroken.losses.get(step, loss), tolerance):
                return f"step {step} has the loss {loss:.9g}, and not {unbroken.losses[step]:.9g}"
        due = other.weights | unbroken.weights
        names = [name for name, w in other.weights.items() if not _close(w, due[name], tolerance)]
        return f"{some(names, 3)} end with other values" if names and at_end else None

    half = trial("resumed", STEPS // 2, False)
    if evidence := differs(half, at_end=False):
        yield (
            f"Some randomness is outside the seeds: in a second run with the same seed, "
            f"{evidence}. Look for a generator with no seed or shared between runs, the time, or "
            "os.urandom. Draw from torch, np.random or random themselves, which are seeded."
        )
        return
    resumed = trial("resumed", STEPS, False)
    lost = [
        f"{name} is {value:g}, and not {unbroken.numbers[name]:g}"
        for name, value in resumed.numbers.items()
        if value == half.numbers.get(name) != unbroken.numbers.get(name, value)
    ]
    if evidence := "; ".join(filter(None, [differs(resumed), some(lost, 3)])):
        yield (
            f"Some state is outside the checkpoint: after a resume at step {STEPS // 2}, "
            f"{evidence}. Keep a task's state in buffers or get_extra_state(), and a hook's in its "
            "state_dict(). Keep no state in a dataset, and use no random generator of your own."
        )
    if evidence := differs(trial("reversed", STEPS, True)):
        yield (
            "The result depends on which rank runs which microbatch: with a step's microbatches in "
            f"another order, {evidence}. Some state passes from one microbatch to the next, such "
            "as your own generator, a counter or a hidden state. Draw from torch, np.random or "
            "random themselves, and count steps in a hook."
        )


def plain_numbers(named: dict[str, Any]) -> dict[str, float]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, owner in named.items()
        for name, value in getattr(owner, "__dict__", {}).items()
        if type(value) in (int, float) and math.isfinite(value)
    }


def _close(one: float, other: float, tolerance: float) -> bool:
    both_nan = math.isnan(one) and math.isnan(other)
    return both_nan or math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance * 1e-3)
