"""What a task must be like, as far as its constructor shows."""

import itertools
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from hvdtrain.errors import UsageError
from hvdtrain.task import Task
from hvdtrain.text import some


def check_task(task: Any, name: str) -> None:
    if not isinstance(task, Task):
        raise UsageError(
            f"model._target_={name} is not a hvdtrain.Task. Make it a subclass, or give a plain "
            f"module a criterion: model=supervised model.module._target_={name}"
        )
    if type(task).loss is Task.loss:
        raise UsageError(f"{name} needs a method loss(batch) that returns (summed loss, count).")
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
