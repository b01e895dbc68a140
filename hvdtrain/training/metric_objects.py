"""A task's torchmetrics objects, which would otherwise see one rank's share of a set."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from hvdtrain.data.transfer import copied, map_tensors
from hvdtrain.distributed.world import World


@contextlib.contextmanager
def measuring(task: Module, world: World) -> Iterator[list[Any]]:
    """Give the metrics that the block updates a fresh start, and then the state of all ranks.

    The list gets those. Others, such as a best score so far, keep their state. All ranks must call.
    """
    families = _families(task)
    before = [[_state(metric) for metric in family] for family in families]
    reset([metric for family in families for metric in family])
    used: list[Any] = []
    yield used
    mine = [any(metric.update_called for metric in family) for family in families]
    updated = world.allgather(mine) if families else []
    for family, states, *by_rank in zip(families, before, *updated, strict=True):
        if any(by_rank):
            used += family
            continue
        for metric, state in zip(family, states, strict=True):
            vars(metric).update(state)
    if used and world.size > 1:
        _merge(used, world)


@contextlib.contextmanager
def unmeasured(task: Module) -> Iterator[None]:
    """Undo what a block gives to the metrics."""
    metrics = [metric for family in _families(task) for metric in family]
    before = [copied(_state(metric)) for metric in metrics]
    yield
    for metric, state in zip(metrics, before, strict=True):
        vars(metric).update(state, _computed=None)


def reset(metrics: list[Any]) -> None:
    for metric in metrics:
        metric.reset()


def _families(task: Module) -> list[list[Any]]:
    """Return the metrics of each outermost metric or collection, whose members may share state."""
    if not (library := sys.modules.get("torchmetrics")):
        return []
    candidates = list(task.modules())
    for value in [value for module in candidates for value in vars(module).values()]:
        if isinstance(value, dict | list | tuple):
            candidates += value.values() if isinstance(value, dict) else value
    families: list[list[Any]] = []
    seen: set[int] = set()
    for each in candidates:
        if isinstance(each, library.Metric | library.MetricCollection) and id(each) not in seen:
            inner = [module for module in each.modules() if id(module) not in seen]
            seen.update(map(id, inner))
            families.append([module for module in inner if isinstance(module, library.Metric)])
    return families


def _state(metric: Any) -> dict[str, Any]:
    # A reset empties lists in place.
    kept = {k: copy.copy(v) if isinstance(v, list) else v for k, v in metric.metric_state.items()}
    return {**kept, "_update_count": metric._update_count}


def _merge(metrics: list[Any], world: World) -> None:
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
