"""Build the config's task, ready to train."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from hvdtrain.config.schema import Config
from hvdtrain.config.targets import build
from hvdtrain.errors import UsageError
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Task
from hvdtrain.text import some


def build_task(
    config: Config,
    metadata: dict[str, Any],
    device: torch.device,
    weights: dict[str, Any] | None = None,
) -> Task:
    reseed(derive(config.seed, "model"), device)
    task = build(config.model, "model", metadata)
    name = config.model["_target_"]
    if not isinstance(task, Task):
        raise UsageError(
            f"model._target_={name} is not a hvdtrain.Task. Make it a subclass, or give a plain "
            f"module a criterion: model=supervised model.module._target_={name}"
        )
    if type(task).loss is Task.loss:
        raise UsageError(f"{name} needs a method loss(batch) that returns (summed loss, count).")
    if lazy := [key for key, parameter in task.named_parameters() if is_lazy(parameter)]:
        raise UsageError(
            f"{some(lazy, 3)} of {name} have no shape yet. Run one example through lazy modules "
            "in the constructor, or give their input sizes."
        )
    if any(parameter.is_complex() for parameter in task.parameters()):
        raise UsageError(f"{name} has complex parameters. Store them with torch.view_as_real.")
    if weights is not None:
        try:
            task.load_state_dict(weights)
        except RuntimeError as error:
            raise UsageError(
                f"The checkpoint does not fit {name} as it is now. Restore the model's code and "
                f"settings, or start another run. {error}"
            ) from error
    return task.to(device).train()


def describe_task(task: Task, config: Config) -> str:
    counts = [0, 0]
    for parameter in task.parameters():
        counts[parameter.requires_grad] += parameter.numel()
    frozen = f" ({counts[False]:,} frozen)" if counts[False] else ""
    exact = ", exact sums" if config.train.exact else ""
    return (
        f"Model: {type(task).__name__}, {sum(counts):,} parameters{frozen}, "
        f"{config.train.precision}{exact}"
    )
