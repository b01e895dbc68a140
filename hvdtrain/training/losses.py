"""Which of a task's methods give its losses, and what they must return."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvdtrain.adapter import Adapter
from hvdtrain.config.phases import phases_of
from hvdtrain.config.schema import BatchConfig, Config
from hvdtrain.config.targets import locate
from hvdtrain.errors import UsageError
from hvdtrain.task import Task

JOINT = "joint_loss"


def default_method(kind: type) -> str:
    """`loss` comes first, since a task that has one may use the other names for anything."""
    has_loss = getattr(kind, "loss", None) is not Task.loss
    return JOINT if not has_loss and callable(getattr(kind, JOINT, None)) else "loss"


def loss_methods(kind: type, config: Config) -> dict[str, str]:
    """Return each phase's method, for a task of that class."""
    return {phase.name: phase.settings.loss or default_method(kind) for phase in phases_of(config)}


def can_shard_weights(task: Task, config: Config) -> bool:
    """FSDP2 needs one backward pass for each forward pass, and one optimizer of the engine's."""
    return loss_methods(type(task), config) == {"": "loss"} and not isinstance(task, Adapter)


def batch_for_training(config: Config) -> BatchConfig:
    """A joint loss compares a step's examples, so they must not be chosen for their length."""
    kind = locate(config.model["_target_"], "model")
    is_joint = isinstance(kind, type) and JOINT in loss_methods(kind, config).values()
    if is_joint and config.batch.by_length is None:
        return replace(config.batch, by_length=False)
    return config.batch


def batch_loss(task: Task, method: str) -> Callable[[Any], tuple[Tensor, Any]]:
    """Return what gives the loss of one batch by itself, which for a joint loss is not a step's."""

    def loss(batch: Any) -> tuple[Tensor, Any]:
        given = task.embed(batch) if method == JOINT else batch  # type: ignore[operator]
        return checked_loss(task, getattr(task, method)(given), method)

    return loss


def checked_loss(task: Task, result: Any, method: str) -> tuple[Tensor, Any]:
    if isinstance(result, tuple | list) and len(result) == 2:
        loss, count = result
        if torch.is_tensor(count) and count.numel() == 1:
            count = count.detach().reshape(())
        if torch.is_tensor(loss) and loss.numel() == 1 and getattr(count, "ndim", 0) == 0:
            return loss.reshape(()), count if torch.is_tensor(count) else float(count)
    raise UsageError(
        f"{type(task).__name__}.{method} must return (summed loss, count), each one number, as "
        "in: return F.cross_entropy(logits, labels, reduction='sum'), len(labels)"
    )
