"""Each step's line of metrics, for the recorder and the hooks."""

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch

from hvdtrain.activity import phase
from hvdtrain.adapter import Adapter
from hvdtrain.checkpoint.shards import is_dtensor, local
from hvdtrain.config.schema import LogConfig
from hvdtrain.monitor.meter import Measured
from hvdtrain.monitor.recorder import Recorder
from hvdtrain.task import Task
from hvdtrain.training.control import Decision
from hvdtrain.training.logged import unreserved
from hvdtrain.training.mixing import MixtureProgress
from hvdtrain.training.progress import Progress
from hvdtrain.training.step import StepResult, TrainPhase, TrainStep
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
            if adapter := self.task if isinstance(self.task, Adapter) else None:
                due |= step.ends_epoch
                by_rank = self.train_step.world.allgather(adapter.take_notes())
                notes = sorted((pair for theirs in by_rank for pair in theirs), key=itemgetter(0))
                adapter.join_notes([note for _, note in notes], step.ends_epoch)
            # These cost a read from the device each.
            extras = self._logged_values(result) if due else {}
            if due and adapter:
                extras |= unreserved(adapter.figures(), line)
            if due and self.settings.weight_norm:
                extras["weight_norm"] = _weight_norm(self.task, self.train_step)
            if self.mixture:
                has_losses = self.train_step.main.objective.is_local and bool(decision.count)
                self.mixture.note(step, result.totals, has_losses and not decision.skipped)
                extras |= self.mixture.metrics() if due else {}
            measured = Measured(
                step,
                step.number,
                decision.count,
                decision.grad_norm,
                result.timings,
                _squared_norms(result),
            )
            write = due or bool(decision.skipped)
            self.recorder.step({**line, **extras}, measured, self._total_steps, write)
            self._record_media(step.number, result)
            if self.mixture and (step.ends_epoch or is_last):
                self.mixture.show(step.number)
        return line

    def _record_media(self, step: int, result: StepResult) -> None:
        for each in self.train_step.phases:
            ran = result.phases.get(each.name)
            if ran and (kept := each.objective.logged_media(ran.totals)):
                each.objective.media_interval.note(step, kept)
                self.recorder.media(step, kept)

    def _line(self, step: AssignedStep, result: StepResult) -> dict[str, Any]:
        decision, main = result.decision, self.train_step.main
        line: dict[str, Any] = {
            "step": step.number,
            "epoch": step.epoch,
            "loss": decision.loss,
            **main.optimizer.rates(),
            "grad_norm": decision.grad_norm,
            "examples": step.examples - len(result.unreadable),
        }
        if decision.skipped:
            line["skipped"] = decision.skipped
        if main.loss_scale.enabled:
            line["loss_scale"] = main.loss_scale.value
        for each in self.train_step.phases:
            if each.name and each.name in result.phases:
                line |= _named(each, _figures(each, result.phases[each.name].decision))
        return line

    def _logged_values(self, result: StepResult) -> dict[str, float]:
        found: dict[str, float] = {}
        for each in self.train_step.phases:
            if each.name in result.phases:
                found |= _named(each, each.objective.logged_values(result.phases[each.name].totals))
        return found


def _figures(each: TrainPhase, decision: Decision) -> dict[str, Any]:
    if decision.skipped == "empty":
        return {"skipped": decision.skipped}
    figures = {"loss": decision.loss, **each.optimizer.rates(), "grad_norm": decision.grad_norm}
    figures |= {"loss_scale": each.loss_scale.value} if each.loss_scale.enabled else {}
    return figures | ({"skipped": decision.skipped} if decision.skipped else {})


def _named(each: TrainPhase, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{each.name}/{key}": value for key, value in values.items()} if each.name else values


def _squared_norms(result: StepResult) -> list[tuple[float, float]]:
    pairs = zip(result.totals["count"], result.totals["squared_norm"], strict=True)
    is_whole = result.decision.count and not result.decision.skipped
    return [] if not is_whole else [pair for pair in pairs if pair[1]]


def _weight_norm(task: Task, train_step: TrainStep) -> float:
    whole = _norm([p.detach() for p in task.parameters() if not is_dtensor(p)])
    if not (places := train_step.main.parallel.layout.places):
        return whole
    by_rank = train_step.world.allgather(
        _norm(list(map(local, filter(is_dtensor, task.parameters()))))
    )
    return math.hypot(whole, *dict(zip(places, by_rank, strict=True)).values())


def _norm(tensors: list[torch.Tensor]) -> float:
    if not tensors:
        return 0.0
    return torch.stack([norm.float() for norm in torch._foreach_norm(tensors)]).norm().item()
