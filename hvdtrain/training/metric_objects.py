"""A task's torchmetrics objects, which would otherwise see one rank's share of a set."""

import sys
from typing import Any

import torch
from torch.nn import Module

from hvdtrain.data.transfer import map_tensors
from hvdtrain.distributed.world import World


def metrics_of(task: Module) -> list[Any]:
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    return [module for module in task.modules() if isinstance(module, kind)] if kind else []


def reset_metrics(task: Module) -> None:
    for metric in metrics_of(task):
        metric.reset()


def merge_metrics(task: Module, world: World) -> None:
    """Give each metric the state of all ranks, reduced as it asks. All ranks must call this."""
    if world.size == 1 or not (metrics := metrics_of(task)):
        return
    mine = [m.metric_state if m.update_called else None for m in metrics]
    by_rank = world.allgather(map_tensors(lambda tensor: tensor.cpu(), mine))
    for metric, *states in zip(metrics, *by_rank, strict=True):
        if states := [state for state in states if state]:
            # torchmetrics' own `sync` needs torch.distributed, and `merge_state` refuses many.
            for name, reduce in metric._reductions.items():
                merged = _merged([state[name] for state in states], reduce)
                setattr(metric, name, map_tensors(lambda t, m=metric: t.to(m.device), merged))  # type: ignore[misc]
            metric._update_count, metric._computed = len(states), None


def _merged(parts: list[Any], reduce: Any) -> Any:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    if getattr(reduce, "__name__", "") == "dim_zero_cat":
        return reduce(parts)
    return reduce(torch.stack(parts)) if reduce else torch.stack(parts)
