"""Each step's line of metrics, for the recorder and the hooks."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from hvdtrain.activity import phase
from hvdtrain.checkpoint.shards import is_dtensor, local
from hvdtrain.config.schema import LogConfig
from hvdtrain.monitor.meter import Measured
from hvdtrain.monitor.recorder import Recorder
from hvdtrain.task import Task
from hvdtrain.training.mixing import MixtureProgress
from hvdtrain.training.progress import Progress
from hvdtrain.training.step import StepResult, TrainStep
from hvdtrain.training.stream import AssignedStep, StepStream


@dataclass
class StepMetrics:
    settings: LogConfig
    task: Task
    train_step: TrainStep
    stream: StepStream
    recorder: Recorder
    mixture: MixtureProgress | None
    _total_steps: int = 0

    def record(self, step: AssignedStep, result: StepResult, progress: Progress) -> dict[str, Any]:
        """Return the metrics that every step has. All ranks must call this."""
        with phase("logging"):
            line, decision = self._line(step, result), result.decision
            if step.ends_epoch or not self._total_steps:  # epochs may differ in length
                self._total_steps = self.stream.total_steps(progress)
            due = step.number % self.settings.every_steps == 0
            is_last = step.number == self._total_steps
            due |= step.number == 1 or is_last or bool(self.mixture and step.ends_epoch)
            # These cost a read from the device each.
            extras = self.train_step.objective.logged_values(result.totals) if due else {}
            if due and self.settings.weight_norm:
                extras["weight_norm"] = _weight_norm(self.task, self.train_step)
            if self.mixture:
                self.mixture.note(step, result.totals, bool(decision.skipped))
                extras |= self.mixture.metrics() if due else {}
            measured = Measured(
                step, decision.count, decision.grad_norm, result.timings, _squared_norms(result)
            )
            write = due or bool(decision.skipped)
            self.recorder.step({**line, **extras}, measured, self._total_steps, write)
            if self.mixture and (step.ends_epoch or is_last):
                self.mixture.show(step.number)
        return line

    def _line(self, step: AssignedStep, result: StepResult) -> dict[str, Any]:
        decision, loss_scale = result.decision, self.train_step.loss_scale
        line: dict[str, Any] = {
            "step": step.number,
            "epoch": step.epoch,
            "loss": decision.loss,
            **self.train_step.optimizer.rates(),
            "grad_norm": decision.grad_norm,
            "examples": step.examples - len(result.unreadable),
        }
        if decision.skipped:
            line["skipped"] = decision.skipped
        if loss_scale.enabled:
            line["loss_scale"] = loss_scale.value
        return line


def _squared_norms(result: StepResult) -> list[tuple[float, float]]:
    pairs = zip(result.totals["count"], result.totals["squared_norm"], strict=True)
    return [] if result.decision.skipped else [pair for pair in pairs if pair[1]]


def _weight_norm(task: Task, train_step: TrainStep) -> float:
    whole = _norm([p.detach() for p in task.parameters() if not is_dtensor(p)])
    if not (places := train_step.parallel.layout.places):
        return whole
    by_rank = train_step.world.allgather(
        _norm(list(map(local, filter(is_dtensor, task.parameters()))))
    )
    return math.hypot(whole, *dict(zip(places, by_rank, strict=True)).values())


def _norm(tensors: list[torch.Tensor]) -> float:
    if not tensors:
        return 0.0
    return torch.stack([norm.float() for norm in torch._foreach_norm(tensors)]).norm().item()
