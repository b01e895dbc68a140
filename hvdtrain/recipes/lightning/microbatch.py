"""Run a module's step, and take from the module all that the step has left in it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from hvdtrain.data.transfer import map_tensors
from hvdtrain.recipes.lightning.attributes import Growth, extend
from hvdtrain.recipes.lightning.logs import Entry
from hvdtrain.recipes.lightning.metrics import Metrics
from hvdtrain.recipes.lightning.trainer import Trainer
from hvdtrain.text import some


class _Travelling:
    """A tensor on its way to other ranks. If it was on a GPU, it goes to each rank's own."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # A copy, since a view would be sent with all that it is a view of.
        self._tensor, self._was_on_host = tensor.to("cpu", copy=True), tensor.is_cpu

    def to(self, device: torch.device) -> torch.Tensor:
        return self._tensor if self._was_on_host else self._tensor.to(device)


class Record:
    """What one microbatch has logged, appended to lists, and given to torchmetrics.

    It is no dataclass, which the engine would look into.
    """

    def __init__(self, entries: list[Entry], tensors: dict[str, Any]) -> None:
        self.entries, self.tensors = entries, map_tensors(_detached, tensors)

    def on_host(self) -> "Record":
        self.entries = [entry.on_host() for entry in self.entries]
        self.tensors = map_tensors(
            lambda t: _Travelling(t) if torch.is_tensor(t) else t, self.tensors
        )
        return self

    def apply(self, module: Any, metrics: Metrics) -> None:
        """Leave in this rank's module what the microbatch would have left."""
        self.tensors = map_tensors(
            lambda t: t.to(module.device) if isinstance(t, _Travelling) else t, self.tensors
        )
        for path, items in self.tensors["lists"]:
            extend(module, path, items)
        metrics.add(self.tensors["metrics"])
        module.trainer.should_stop |= self.tensors["stops"]


@dataclass
class Capture:
    """`recording` fills it when its block is over."""

    entries: list[Entry] = field(default_factory=list)
    tensors: dict[str, Any] = field(default_factory=dict)


@contextlib.contextmanager
def recording(trainer: Trainer, metrics: Metrics, method: str) -> Iterator[Capture]:
    module, capture, trains = trainer.lightning_module, Capture(), method == "training_step"
    # In training, the engine joins what microbatches do to buffers.
    growth, settings = Growth(module, with_buffers=not trains), _settings(trainer)
    trained = [(each, each.requires_grad) for each in module.parameters()] if trains else []
    trainer.stage, trainer.in_microbatch = "train" if trains else "validate", True
    try:
        with metrics.set_aside(method) as updates:
            yield capture
    finally:
        trainer.in_microbatch, capture.entries = False, trainer._results.take()
        added, changed = growth.take()  # also of a step that fails, and is tried again
    capture.tensors = {"lists": added, "metrics": updates, "stops": trainer.should_stop}
    if changed:
        trainer.findings.warn(
            f"{method} changes {some((f'self.{name}' for name in changed), 4)}, but on several "
            "ranks each copy of the module sees only its own share of the batches. If a result "
            "depends on it, append to a list, use self.log or torchmetrics, or count by "
            "self.global_step."
        )
    if _settings(trainer) != settings:
        trainer.findings.refuse(
            f"{method} or on_train_batch_start changes the learning rate or another setting of "
            "the optimizer, but a rank may have no microbatch in a step, or several. Return a "
            "scheduler with interval='step', or set it in on_train_batch_end."
        )
    if any(each.requires_grad != before for each, before in trained):
        trainer.findings.refuse(
            "training_step or on_train_batch_start freezes or unfreezes parameters, but the ranks "
            "must agree on those before a step starts. Do it in the constructor, "
            "on_train_epoch_start or on_train_batch_end."
        )


def _settings(trainer: Trainer) -> list[Any]:
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    names = ("lr", "weight_decay", "momentum", "betas")
    return [_numbers(group.get(name)) for group in groups for name in names]


def _numbers(value: Any) -> Any:
    return value.tolist() if torch.is_tensor(value) else value


def _detached(value: Any) -> Any:
    return value.detach() if torch.is_tensor(value) else value
