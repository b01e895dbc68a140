"""Habits from other trainers and from plain loops that would have another effect here, or none."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.optim.muon import Muon

# Lightning's and timm's methods, by how their names begin, and what takes their place.
_FOREIGN = {
    ("configure_optimizers", "param_groups"): "Use optim, schedule and parameter_groups()",
    ("validation_step", "validation_epoch_end"): "Use statistics(batch) and scores(totals)",
    ("on_train_", "on_validation_", "on_before_", "on_after_", "on_fit_"): "Use a hvdtrain.Hook",
}
_MOST_HOOKED = 4


def uncalled_methods(task: Task, loss: str) -> Iterator[str]:
    """Only those beside the `loss` count: a base class may well serve another trainer too."""
    owner = next((kind for kind in type(task).__mro__ if loss in vars(kind)), Task)
    own = {name: value for name, value in vars(owner).items() if hasattr(value, "__code__")}
    called = {name for method in own.values() for name in method.__code__.co_names}
    for prefixes, remedy in _FOREIGN.items():
        if names := [name for name in own if name.startswith(prefixes) and name not in called]:
            yield f"hvdtrain never calls {owner.__name__}.{some(names, 3)}. {remedy}."


def coarse_weights(task: Task, optimizer: Optimizer) -> Iterator[str]:
    # Another library's may round at random, or keep the remainder.
    is_plain = type(optimizer).__module__.startswith("torch.") or isinstance(optimizer, Muon)
    names = [n for n, p in task.named_parameters() if p.requires_grad and p.itemsize < 4]
    if names and is_plain:
        yield (
            f"{some(names, 3)} are trained in 16 bits, where an update below about a thousandth of "
            "a weight is rounded away. Keep them in float32, and set train.precision=bf16."
        )


def clipping_hooks(task: Task) -> Iterator[str]:
    hooked = [(n, p, p._backward_hooks) for n, p in task.named_parameters() if p._backward_hooks]
    for name, parameter, hooks in hooked[:_MOST_HOOKED]:
        if not all(_is_linear(hook, parameter) for hook in hooks.values()):
            yield (
                f"A hook on {name} clips or normalizes its gradient, but sees one microbatch's "
                "sum, and not the global batch's mean. Use optim.clip_value or optim.clip_norm."
            )
            return


def _is_linear(hook: Callable[[Tensor], Any], parameter: Tensor) -> bool:
    def response(size: float) -> float:
        gradient = torch.full(parameter.shape, size, dtype=parameter.dtype, device=parameter.device)
        changed = hook(gradient)
        return (gradient if changed is None else changed).abs().max().item() / size

    small, large = response(2**-10), response(2**14)
    return abs(small - large) <= 0.01 * max(small, large)
