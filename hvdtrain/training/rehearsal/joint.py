"""Test a task that has `embed` and `joint_loss`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hvdtrain.distributed.world import World
from hvdtrain.task import Task
from hvdtrain.training.losses import JOINT, default_method
from hvdtrain.training.parallel.buffers import Buffers
from hvdtrain.training.rehearsal.passes import joint_loss
from hvdtrain.training.rehearsal.stage import EMBED, Stage
from hvdtrain.training.rehearsal.sums import MEAN_LOSS
from hvdtrain.training.rehearsal.traces import untouched
from hvdtrain.training.rows import joined

_COPIES = 4
# A GPU's kernels add in an order that varies. Another dropout mask changes rows by a tenth or more.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2


def unrepeatable_rows(stage: Stage, batch: Any) -> Iterator[str]:
    """The gradient of the first pass's rows goes back through the second pass's graph."""
    with untouched(stage.task):
        (buffers := Buffers(stage.task, World(), exact=False)).snapshot()
        first = stage.embed(batch)
        buffers.restore()
        second = stage.embed(batch)
    tolerance = _HALF_TOLERANCE if stage.precision.endswith("16") else _TOLERANCE
    for one, other in zip(first.tensors, second.tensors, strict=True):
        apart = ((one.float() - other.float()).norm() / one.float().norm()).item()
        if one.is_floating_point() and apart > tolerance:
            yield (
                f"{stage.name}.embed gives rows that differ by {apart:.1%} when it runs again with "
                "the same seed and buffers, which it must do when a rank has several microbatches. "
                "The gradient would be wrong. Draw from torch, np.random or random themselves, and "
                "keep state in buffers."
            )
            return


def averaged_joint_loss(stage: Stage, batch: Any) -> Iterator[str]:
    """Parts of a batch have a loss of their own kind, but copies of it keep a sum's scale."""

    def values(copies: int) -> tuple[float, float]:
        with untouched(stage.task):
            return joint_loss(stage, joined([rows] * copies).embedded())

    with untouched(stage.task):
        rows = stage.embed(batch)
    (loss, count), (more, more_count) = values(1), values(_COPIES)
    # Copies add log 4 to a mean cross-entropy, or twice that if it is taken both ways.
    is_shifted = any(math.isclose(more - loss, n * math.log(_COPIES), rel_tol=0.01) for n in (1, 2))
    if loss and more_count == _COPIES * count and (is_shifted or 0.9 < more / loss < _COPIES / 2):
        yield (
            f"{stage.name}.{JOINT} {MEAN_LOSS}: {len(rows)} rows give {loss:.4g}, and {_COPIES} "
            f"copies of them {more:.4g}. hvdtrain divides by the count itself. Use "
            "reduction='sum', or return a count of 1."
        )


def embedding_stage(stage: Stage) -> Stage:
    """Return a stage for the tests of what one microbatch does by itself."""
    return replace(stage, method=EMBED) if stage.method == JOINT else stage


def unused_joint_loss(task: Task, methods: list[str]) -> Iterator[str]:
    kind = type(task)
    has_both = all(callable(getattr(kind, name, None)) for name in (EMBED, JOINT))
    if has_both and methods == [default_method(kind)] == ["loss"]:
        yield (
            f"{kind.__name__} has both loss and {JOINT}, and only loss is trained, one microbatch "
            f"at a time. To train {JOINT} over the global batch, remove loss, or set "
            f"phases.main.loss={JOINT}."
        )
