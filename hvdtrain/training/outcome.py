"""What a step came to, judged from its table of sums; the same on every rank."""

import math
from dataclasses import dataclass, field

import numpy as np

from hvdtrain.training.precision import LossScale

# Rows of the step's table. Each microbatch has a column that one rank writes, so sums are exact.
LOSS, COUNT, SQUARE, NON_FINITE_BUFFERS, OVERFLOWED, UNREADABLE = ROWS = range(6)


@dataclass
class Outcome:
    """`skipped` is None, or why: 'empty', 'overflow' (the loss scale absorbs it), 'norm' (over
    `optim.skip_norm`), or what was not finite. `bad_microbatches` are at fault, by place.

    `timings` has each rank's row for the step before. `squares` has the count and the squared
    gradient norm of the microbatches that were measured.
    """

    loss: float
    count: float
    grad_norm: float
    requests: list[bool] = field(default_factory=list)
    skipped: str | None = None
    bad_microbatches: list[int] = field(default_factory=list)
    unreadable: dict[int, str] = field(default_factory=dict)
    timings: np.ndarray = field(default_factory=lambda: np.empty(0))
    squares: list[tuple[float, float]] = field(default_factory=list)


def classify_step(
    rows: list[list[float]], norm: float, skip_norm: float | None, loss_scale: LossScale | None
) -> Outcome:
    """`norm` is that of the summed gradient. The loss scale learns from the verdict."""
    count = sum(rows[COUNT])
    divisor = count or math.nan
    outcome = Outcome(sum(rows[LOSS]) / divisor, count, norm / divisor)
    sums = zip(rows[LOSS], rows[COUNT], strict=True)
    faults = {
        "loss": [float(not math.isfinite(loss + counted)) for loss, counted in sums],
        "buffers": rows[NON_FINITE_BUFFERS],
        "gradient": rows[OVERFLOWED],
    }
    fault = next((name for name, flags in faults.items() if any(flags)), None)
    if not count:
        outcome.skipped = "empty"
    elif fault or not math.isfinite(norm):
        outcome.skipped, outcome.grad_norm = fault or "gradient", math.nan
        outcome.bad_microbatches = [
            slot for slot, flag in enumerate(faults[outcome.skipped]) if flag
        ]
        if outcome.skipped == "gradient" and loss_scale and loss_scale.absorb():
            outcome.skipped = "overflow"
    elif outcome.grad_norm > (skip_norm or math.inf):
        outcome.skipped = "norm"
    elif loss_scale:
        loss_scale.after_good_step()
    return outcome
