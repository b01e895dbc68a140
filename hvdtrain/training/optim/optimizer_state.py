"""An optimizer's `state_dict` by parameter name, so that regrouping cannot misplace any of it."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdtrain.training.optim.running_values import as_built, changed
from hvdtrain.training.strides import dense_strides


class OptimizerState:
    """Of the groups it keeps what has changed since this was made, except the learning rate."""

    def __init__(self, optimizer: Optimizer, parameters: dict[str, Any]) -> None:
        self._optimizer = optimizer
        names = {parameter: name for name, parameter in parameters.items()}
        self._groups = [[names.get(p, "") for p in g["params"]] for g in optimizer.param_groups]
        # torch numbers the parameters in the order of the groups.
        self._names = [name for group in self._groups for name in group]
        self._built = [as_built(_settings(group)) for group in optimizer.param_groups]
        # Once changed, a setting is always saved: on_start may change it again on a resume.
        self._running: list[set[str]] = [set() for _ in self._built]

    def state_dict(self) -> dict[str, Any]:
        packed = dict(self._optimizer.state_dict())
        state, groups = dict(packed.pop("state", {})), packed.pop("param_groups", self._built)
        for keys, group, built in zip(self._running, groups, self._built, strict=False):
            keys.update(changed(_settings(group), built))
        by_name = {name: state.pop(n) for n, name in enumerate(self._names) if n in state}
        return {
            "class": type(self._optimizer).__name__,
            "parameters": by_name,
            "groups": [
                {key: group[key] for key in sorted(keys) if key in group}
                for group, keys in zip(groups, self._running, strict=False)
            ],
            "group_members": self._groups,
            # State under a key that is no parameter, and what a subclass adds to the whole.
            "shared": state,
            "extra": packed,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["class"] != type(self._optimizer).__name__:
            return
        by_number = {n: saved["parameters"].get(name) for n, name in enumerate(self._names)}
        by_number = {number: state for number, state in by_number.items() if state is not None}
        packed = {**self._optimizer.state_dict(), **saved.get("extra", {})}
        # Some optimizers make their state at once, and need it for a parameter that is new.
        packed["state"] = {**packed.get("state", {}), **by_number, **saved.get("shared", {})}
        members = zip(saved.get("group_members", self._groups), saved["groups"], strict=False)
        running = {name: values for names, values in members for name in names}
        by_group: list[dict[str, Any]] = [
            running.get(names[0], {}) if names else {} for names in self._groups
        ]
        for group, values in zip(packed.get("param_groups", ()), by_group, strict=False):
            group.update(values, params=_Numbers(group.get("params", ())))
        for keys, values in zip(self._running, by_group, strict=True):
            keys.update(values)
        self._optimizer.load_state_dict(packed)
        order = [p for group in self._optimizer.param_groups for p in group["params"]]
        for number, state in by_number.items():
            _repair(self._optimizer.state.get(order[number]), state, order[number])


class _Numbers(list[int]):
    """torch looks for every tensor's parameter in these lists, which would take quadratic time."""

    @cached_property
    def _members(self) -> frozenset[int]:
        return frozenset(self)

    def __contains__(self, number: object) -> bool:
        return number in self._members


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "lr")}


def _repair(state: Any, saved: Any, parameter: Tensor) -> None:
    for key, value in state.items() if isinstance(state, dict) else ():
        if not (torch.is_tensor(value) and torch.is_tensor(original := saved.get(key))):
            continue
        # torch casts state to its parameter's type, which spoils a count or a wider copy.
        if original.dtype != value.dtype and key != "step":
            state[key] = value = original.to(value.device)
        # Fused kernels walk memory, so state must be laid out like its (channels-last) parameter.
        if value.shape == parameter.shape and value.stride() != dense_strides(parameter):
            state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
