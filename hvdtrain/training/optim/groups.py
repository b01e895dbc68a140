"""The optimizer's parameter groups."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hvdtrain.config.schema import Config, OptimConfig
from hvdtrain.errors import UsageError
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.selection import Selection

Group = dict[str, Any]


def parameter_groups(task: Task, config: Config) -> list[Group]:
    """Where a hook may thaw them, a task that leaves out frozen ones is asked as if none were."""
    with _all_trainable(task) if any(config.hooks.values()) else contextlib.nullcontext():
        groups = [{**group, "params": list(group["params"])} for group in task.parameter_groups()]
    grouped = {parameter for group in groups for parameter in group["params"]}
    if lost := [n for n, p in task.named_parameters() if p.requires_grad and p not in grouped]:
        raise UsageError(
            f"{type(task).__name__}.parameter_groups() leaves out {some(lost)}. "
            "Add them to a group, or freeze them with requires_grad_(False)."
        )
    if strangers := [p for p in grouped - set(task.parameters()) if p.requires_grad]:
        raise UsageError(
            f"{type(task).__name__}.parameter_groups() has a tensor of the shape "
            f"{min(list(p.shape) for p in strangers)} that is not among the task's parameters, so "
            "it would be neither trained nor saved. Make it an nn.Parameter or a layer of the task."
        )
    return [group for group in groups if group["params"]]


def groups_within(groups: list[Group], selection: Selection, optim: OptimConfig) -> list[Group]:
    """Return what one optimizer gets of the task's groups."""
    groups = [{**g, "params": [p for p in g["params"] if p in selection]} for g in groups]
    if not optim.decay_norms_and_biases:
        groups = [
            {**group, **settings, "params": [p for p in group["params"] if (p.dim() > 1) == matrix]}
            for group in groups
            for matrix, settings in ((True, {}), (False, {"weight_decay": 0.0}))
        ]
    return [group for group in groups if group["params"]]


@contextlib.contextmanager
def _all_trainable(task: Task) -> Iterator[None]:
    frozen = [p for p in task.parameters() if p.is_floating_point() and not p.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    yield
    for parameter in frozen:
        parameter.requires_grad_(False)
