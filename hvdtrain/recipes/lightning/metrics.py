"""A module's torchmetrics objects, updated a microbatch at a time and added up in plan order."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from hvdtrain.recipes.lightning.trainer import Findings

_JOINS: dict[str, Any] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
}
# An evaluation keeps every microbatch's state until its end. The engine merges larger ones.
_MOST_KEPT = 2**12
States = dict[str, dict[str, Any]]


class Metrics:
    def __init__(self, module: Module, findings: Findings) -> None:
        self._findings = findings
        self._by_name: dict[str, Any] = {}
        self._all: list[Any] = []
        if not (library := sys.modules.get("torchmetrics")):
            return
        for name, each in _layers(module):
            if isinstance(each, library.MetricCollection):
                # Its members would share state, in groups that each rank finds from its own data.
                each._enable_compute_groups, each._groups_checked, each._groups = False, False, {}
            elif isinstance(each, library.Metric):
                self._all.append(each)
                self._by_name |= {name: each} if each._defaults else {}

    @contextlib.contextmanager
    def set_aside(self, method: str) -> Iterator[States]:
        """Let the block update empty metrics. The dict gets their states; they get theirs back."""
        trains, updates = method == "training_step", States()
        chosen = {name: m for name, m in self._by_name.items() if _can_join(m, trains)}
        counts = {name: metric._update_count for name, metric in self._by_name.items()}
        before = {name: _state(metric) for name, metric in chosen.items()}
        for metric in chosen.values():
            vars(metric).update(_empty(metric), _update_count=0, _computed=None)
        try:
            yield updates
        finally:
            for name, metric in self._by_name.items():
                if name not in chosen:
                    if trains and metric._update_count != counts[name]:
                        self._findings.warn(
                            f"The state of self.{name} cannot be summed over ranks, so in training "
                            "it covers one rank's share. Log its value for each batch instead."
                        )
                    continue
                if metric._computed is not None:
                    self._findings.warn(
                        f"self.{name}.compute() in {method} covers that microbatch alone. Give "
                        "self.log the metric itself, or compute it at the epoch's end."
                    )
                if metric._update_count:
                    updates[name] = _state(metric)
                vars(metric).update(before[name], _computed=None)

    def add(self, updates: States) -> None:
        for name, state in updates.items():
            metric = self._by_name[name]
            for key, reduction in metric._reductions.items():
                if isinstance(total := getattr(metric, key), list):
                    total.extend(state[key])
                else:
                    setattr(metric, key, _JOINS[reduction.__name__](total, state[key]))
            metric._update_count += state["_update_count"]
        for metric in self._all if updates else ():  # a wrapper caches its value too
            metric._computed = None

    def state_dict(self) -> States:
        return {name: _state(m) for name, m in self._by_name.items() if m._update_count}

    def load_state_dict(self, states: States) -> None:
        for name in states.keys() & self._by_name.keys():
            vars(self._by_name[name]).update(states[name], _computed=None)


def _layers(module: Module) -> Iterator[tuple[str, Any]]:
    """On a CPU, metrics work from a plain list or dict too."""
    seen: set[Module] = set()
    yield from module.named_modules(seen)
    for name, value in vars(module).items():
        if isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, Module):
                    yield from item.named_modules(seen, f"{name}[{key!r}]")


def _can_join(metric: Any, at_once: bool) -> bool:
    if any(kind.__name__ == "WrapperMetric" for kind in type(metric).__mro__):
        return False  # such as a window over the last few updates
    tensors = {k: v for k, v in metric._defaults.items() if not isinstance(v, list)}
    adds_up = all(getattr(metric._reductions[key], "__name__", "") in _JOINS for key in tensors)
    return adds_up and (at_once or sum(map(torch.numel, tensors.values())) <= _MOST_KEPT)


def _state(metric: Any) -> dict[str, Any]:
    return {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}


def _empty(metric: Any) -> dict[str, Any]:
    def empty(default: Any, reduction: Any) -> Any:
        if isinstance(default, list):
            return []
        is_sum = reduction.__name__ == "dim_zero_sum"
        return torch.zeros_like(default) if is_sum else default.clone()

    return {key: empty(value, metric._reductions[key]) for key, value in metric._defaults.items()}
