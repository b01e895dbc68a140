"""What a task must be like, as far as its constructor shows."""

import itertools
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from hvdtrain.adapter import Adapter
from hvdtrain.config.schema import Config
from hvdtrain.errors import UsageError
from hvdtrain.task import Task
from hvdtrain.text import some, suggestion
from hvdtrain.training.losses import JOINT, can_shard_weights, loss_methods


def check_task(task: Any, config: Config) -> None:
    name = config.model["_target_"]
    if not isinstance(task, Task):
        raise UsageError(
            f"model._target_={name} is not a hvdtrain.Task. Make it a subclass, or give a plain "
            f"module a criterion: model=supervised model.module._target_={name}"
        )
    _check_losses(task, name, config)
    tensors = dict(itertools.chain(task.named_parameters(), task.named_buffers()))
    if lazy := [key for key, tensor in tensors.items() if is_lazy(tensor)]:
        raise UsageError(
            f"{some(lazy, 3)} of {name} have no shape yet. Run one example through lazy modules "
            "in the constructor, or give their input sizes."
        )
    if any(parameter.is_complex() for parameter in task.parameters()):
        raise UsageError(f"{name} has complex parameters. Store them with torch.view_as_real.")
    saved = {key: value for key, value in task.state_dict().items() if torch.is_tensor(value)}
    if sparse := [key for key, tensor in saved.items() if tensor.layout != torch.strided]:
        raise UsageError(
            f"{some(sparse, 3)} of {name} are sparse, which a checkpoint cannot hold. Register a "
            "constant with persistent=False, and keep anything else dense."
        )
    for tensor in tensors.values():
        # Nothing can be copied into an expanded tensor, whose elements share their memory.
        if tensor.layout == torch.strided and 0 in tensor.stride():
            tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)


def _check_losses(task: Task, name: str, config: Config) -> None:
    kind = type(task)
    for phase, method in (methods := loss_methods(kind, config)).items():
        if method == "loss" and kind.loss is Task.loss:
            other = f", or name another in phases.{phase}.loss" * bool(phase)
            raise UsageError(
                f"{name} needs a method loss(batch) that returns (summed loss, count){other}."
            )
        if not callable(getattr(task, method, None)):
            own = [each for each in dir(kind) if not hasattr(Task, each)]
            hint = suggestion(method, own) or " Name a method that returns (summed loss, count)."
            raise UsageError(
                f"phases.{phase}.loss is {method}, but {name} has no such method.{hint}"
            )
    is_joint = JOINT in methods.values()
    if is_joint and not callable(getattr(task, "embed", None)):
        raise UsageError(
            f"{name} has {JOINT}, and so needs a method embed(batch) that returns a row for each "
            "example."
        )
    if is_joint and config.sync.method == "local":
        raise UsageError(
            f"{JOINT} does not work with sync=local, where each rank has weights of its own. Set "
            "sync=ring."
        )
    if isinstance(task, Adapter) and config.phase_nodes():
        raise UsageError(
            f"{name} has one loss, so it does not work with phases. Remove phases, or write a "
            "hvdtrain.Task with a method for each loss."
        )
    if config.train.shard == "weights" and not can_shard_weights(task, config):
        raise UsageError(
            f"train.shard=weights does not work with {JOINT if is_joint else name}. "
            "Set train.shard=optimizer."
        )
