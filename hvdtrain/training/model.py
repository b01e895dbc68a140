"""Build the config's task, ready to train."""

from typing import Any

import torch

from hvdtrain.checkpoint.shards import Shard
from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.config.schema import Config, TrainConfig
from hvdtrain.data.plan import EpochPlan
from hvdtrain.errors import UsageError
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.building.blueprint import Blueprint
from hvdtrain.training.frozen_base import Record, names_in_source
from hvdtrain.training.layout import Layout
from hvdtrain.training.loading import load_into, move_buffers
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.optim.schedule_free import has_modes


def build_task(config: Config, metadata: dict[str, Any], device: torch.device) -> Task:
    """Return the whole task on one device."""
    return Blueprint.of(config, metadata, device, lazy=False).whole(device)


def load_weights(
    task: Task, saved: SharedSnapshot, layout: Layout, device: torch.device, base: Record | None
) -> None:
    """All ranks must call this. The weights in `base` stay, and must have been verified."""
    own = task.state_dict()
    weights = saved.take_weights(layout.shards(own), device)
    weights |= {name: own[name] for name in (base or {}).get("checksums", ())}
    with layout.world.fail_together():
        _fill_empty_buffers(task, weights)
        try:
            if odd := [name for name, value in weights.items() if getattr(value, "is_meta", False)]:
                raise RuntimeError(f"{some(odd, 4)} have different shapes in the checkpoint.")
            load_into(task, {n: own[n] if isinstance(v, Shard) else v for n, v in weights.items()})
        except RuntimeError as error:
            raise UsageError(
                f"The checkpoint does not fit {type(task).__name__} as it is now. Restore the "
                f"model's code and settings, or start another run. {error}"
            ) from error
        # Loading may have made new tensors.
        move_buffers(task, device) if layout.places else task.to(device)


def _fill_empty_buffers(task: Task, weights: dict[str, Any]) -> None:
    """torch would refuse to load a buffer that is None until the first forward pass."""
    spare = weights.keys() - task.state_dict().keys()
    for prefix, module in task.named_modules() if spare else ():
        for key in [key for key, tensor in module._buffers.items() if tensor is None]:
            # A wrapper saves its module's tensors without its own part of the name.
            path = f"{prefix}.{key}".lstrip(".")
            if found := spare & {path, path.partition(".")[2]}:
                module._buffers[key] = weights[max(found, key=len)].clone()


def describe_task(task: Task, train: TrainConfig) -> str:
    counts = [0, 0]
    for parameter in task.parameters():
        counts[parameter.requires_grad] += parameter.numel()
    frozen = f" ({counts[False]:,} frozen)" if counts[False] else ""
    exact = ", exact sums" if train.exact else ""
    return (
        f"Model: {type(task).__name__}, {sum(counts):,} parameters{frozen}, "
        f"{train.precision}{exact}"
    )


def flops_per_unit(task: Task, plan: EpochPlan, epoch: int) -> float | None:
    """Return what training on one token or second costs, at that epoch's mean length."""
    planned, cost = plan.epoch(epoch), task.training_flops
    length = float(planned.sizes.sum()) / len(planned.order)
    # A task may have a counter of its own by that name.
    flops = cost(length) if length and callable(cost) else None
    return flops and flops / length


def checkpoint_bytes(task: Task, optimizers: list[ScheduledOptimizer], config: Config) -> int:
    """Estimate a checkpoint's size. An average, outer momentum or error copies the weights."""
    base, state = set(names_in_source(task)), task.state_dict()
    tensors = (value for n, value in state.items() if hasattr(value, "nbytes") and n not in base)
    averages = config.train.ema_decay or any(has_modes(each.optimizer) for each in optimizers)
    copies = 1 + bool(averages) + (config.sync.method in ("local", "powersgd"))
    weights = sum(tensor.nbytes for tensor in tensors)
    return copies * weights + sum(each.state_bytes() for each in optimizers)
