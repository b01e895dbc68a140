"""Test a task whose step has several passes over the microbatches."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from hvdtrain.distributed.world import World
from hvdtrain.training.losses import JOINT, checked_loss
from hvdtrain.training.parallel.buffers import Buffers
from hvdtrain.training.rehearsal.stage import EMBED, Stage
from hvdtrain.training.rehearsal.traces import untouched

# A difference counts if it is this many times that between two like trials.
_OVER_NOISE = 100


def carried_values(stages: list[Stage], batch: Any, other: Any) -> Iterator[str]:
    """A pass takes all microbatches in turn, so what it leaves on the task is the last one's."""
    for number, stage in enumerate(stages):
        earlier, later = stages[:number], functools.partial(_loss, stage, batch)
        if earlier and _follows(stage, [each.loss for each in earlier], later, batch, other):
            names = " or ".join(each.method for each in earlier)
            yield _finding(stage, names, "Compute it again from the batch")
        if stage.method == JOINT:
            with untouched(stage.task):
                later = functools.partial(_joint_value, stage, stage.embed(batch).embedded())
            if _follows(stage, [stage.embed], later, batch, other):
                yield _finding(stage, EMBED, "Return it from embed, with a row for each example")


def joint_loss(stage: Stage, embedded: Any) -> tuple[float, float]:
    method = getattr(stage.task, JOINT)
    loss, count = checked_loss(stage.task, stage.call(method, embedded), JOINT)
    return float(loss.detach()), float(count)


def _loss(stage: Stage, batch: Any) -> float:
    return stage.loss(batch).values["loss"]


def _joint_value(stage: Stage, embedded: Any) -> float:
    return joint_loss(stage, embedded)[0]


def _follows(
    stage: Stage,
    earlier: list[Callable[[Any], Any]],
    later: Callable[[], float],
    batch: Any,
    other: Any,
) -> bool:
    """Does `later` depend on which batch the `earlier` passes have had?"""

    def after(first: Any) -> float:
        with untouched(stage.task):
            (buffers := Buffers(stage.task, World(), exact=False)).snapshot()
            for run in earlier:
                run(first)
            buffers.restore()
            return later()

    usual, changed = after(batch), after(other)
    if changed == usual:
        return False
    noise = abs(after(batch) - usual) + abs(after(other) - changed)
    if stage.loader_options.device.type == "cuda":  # where like trials may agree by chance
        noise += 1e-7 * abs(usual)
    return abs(changed - usual) > _OVER_NOISE * noise


def _finding(stage: Stage, source: str, remedy: str) -> str:
    return (
        f"{stage.name}.{stage.method} uses something that {source} leaves on the task, such as "
        "self.output. That value comes from the rank's last microbatch, which may not be the "
        f"current one. {remedy}."
    )
