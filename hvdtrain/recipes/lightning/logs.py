"""Take what a module gives to `self.log`, and reduce it as Lightning does."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hvdtrain.data.transfer import leaves
from hvdtrain.errors import UsageError

_REDUCTIONS: dict[str, Any] = {"mean": operator.add, "sum": operator.add, "max": max, "min": min}


@dataclass
class Entry:
    """One call of `self.log`. For a torchmetrics object, `value` is that of its last `forward`."""

    name: str
    value: Any
    weight: int | None
    on_step: bool
    on_epoch: bool
    reduction: str
    # The torchmetrics object's name in the module.
    metric: str | None = None
    # Which of several validation loaders it is from, as the end of a name.
    suffix: str = ""

    def full_name(self, level: str) -> str:
        return self.name + (f"_{level}" if self.on_step and self.on_epoch else "") + self.suffix

    def on_host(self) -> "Entry":
        return dataclasses.replace(self, value=None if self.value is None else float(self.value))


class Results:
    """`LightningModule.log` checks its arguments, fills in the defaults, and passes them here."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self.suffix = ""

    def log(self, method: str, name: str, value: Any, **how: Any) -> None:
        reduction = getattr(how["reduce_fx"], "__name__", how["reduce_fx"]).lower()
        reduction = "mean" if reduction == "avg" else reduction
        if reduction not in _REDUCTIONS or isinstance(value, Mapping):
            raise UsageError(
                f"self.log({name!r}) in {method} needs one number or a torchmetrics object, and a "
                f"reduce_fx among {', '.join(_REDUCTIONS)}."
            )
        metric = None if torch.is_tensor(value) else how["metric_attribute"]
        value = value._forward_cache if metric else value
        value = value.detach() if torch.is_tensor(value) and value.numel() == 1 else None
        levels = how["on_step"], how["on_epoch"]
        suffix = self.suffix if how["add_dataloader_idx"] else ""
        self._entries.append(
            Entry(name, value, how["batch_size"], *levels, reduction, metric, suffix)
        )

    def take(self) -> list[Entry]:
        entries, self._entries = self._entries, []
        return entries


class Tally:
    """Reduces the entries of a step or of an epoch, in the order in which they are added."""

    def __init__(self, level: str) -> None:
        self._level = level
        # By name: a total and a weight, or a torchmetrics object's name.
        self.state: dict[str, Any] = {}

    def add(self, entries: Iterable[Entry]) -> "Tally":
        for entry in entries:
            name = entry.full_name(self._level)
            if not (entry.on_step if self._level == "step" else entry.on_epoch):
                continue
            if entry.metric and self._level == "epoch":
                self.state[name] = entry.metric
            elif entry.value is not None:
                weight = (entry.weight or 1) if entry.reduction == "mean" else 0
                value = float(entry.value) * (weight or 1)
                if name in self.state:
                    total, before = self.state[name]
                    value, weight = _REDUCTIONS[entry.reduction](total, value), before + weight
                self.state[name] = (value, weight)
        return self

    def values(self, module: torch.nn.Module) -> dict[str, float]:
        return {
            name: _computed(module, name, kept)
            if isinstance(kept, str)
            else kept[0] / (kept[1] or 1)
            for name, kept in self.state.items()
        }

    def reset(self, module: Any) -> None:
        for kept in self.state.values():
            if isinstance(kept, str):
                module.get_submodule(kept).reset()
        self.state = {}


def with_bare_names(values: Mapping[str, float], level: str) -> dict[str, float]:
    """A value that is logged for both steps and epochs also goes by its plain name."""
    bare = {}
    for name, value in values.items():
        stem, mark, number = name.partition("/dataloader_idx_")
        bare[stem.removesuffix(f"_{level}") + mark + number] = value
    return {**bare, **values}


def batch_size(batch: Any, entries: list[Entry]) -> int | None:
    """Return the `batch_size=` of the logged loss, or else the first tensor's length."""
    given = [entry for entry in entries if entry.weight is not None]
    of_loss = (entry.weight for entry in given if "loss" in entry.name.lower())
    return next(of_loss, None) or first_length(batch) or next((e.weight for e in given), None)


def first_length(batch: Any) -> int | None:
    lengths = (len(leaf) if leaf.dim() else 1 for _, leaf in leaves(batch) if torch.is_tensor(leaf))
    return next(lengths, None) or getattr(batch, "num_graphs", None)


def _computed(module: Any, name: str, metric: str) -> float:
    value = module.get_submodule(metric).compute()
    if not (torch.is_tensor(value) and value.numel() == 1):
        raise UsageError(
            f"self.log({name!r}) has a metric whose compute() is not one number. Compute it at "
            "the epoch's end, and log its parts."
        )
    return float(value)
