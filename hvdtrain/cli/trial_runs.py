"""The short runs of `hvdtrain check`: the real engine, in a temporary folder."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from hvdtrain.activity import activity
from hvdtrain.check.repeatability import STEPS, Trace, plain_numbers
from hvdtrain.cli.assembly import Assembly
from hvdtrain.cli.job import Job
from hvdtrain.config.schema import Config, RunConfig
from hvdtrain.data.plan import EpochPlan, Plan, Position, Step
from hvdtrain.hook import Hook, Run
from hvdtrain.task import Task
from hvdtrain.training.loop import Loop
from hvdtrain.training.reference import Reference

_MOST_EXAMPLES = 8


def trial_run(
    job: Job, config: Config, folder: str, steps: int, reverse: bool, reference: Reference
) -> tuple[Trace, Task]:
    """Train up to `steps` on small microbatches, or resume the run in `folder`."""
    config, trace = copy.deepcopy(config), Trace()
    config.train.stop_after = steps
    config.train.max_steps = config.train.max_steps and max(config.train.max_steps, STEPS)
    if config.train.max_examples:  # an epoch may be a single step
        config.train.epochs = max(config.train.epochs, STEPS)
    # BatchNorm needs several examples in each piece.
    most = max(_MOST_EXAMPLES, 4 * config.batch.split)
    config.batch.size = min(config.batch.size or most, most)
    with quietly(), job.cleanup:
        assembly = TrialAssembly(job, config, folder, reverse)
        assembly.reference = reference
        loop = assembly.build_loop()
        loop.triggers = replace(loop.triggers, has_val=False)
        hooks = {f"hooks.{name}": hook for name, hook in loop.hooks.by_name.items()}
        loop.hooks.by_name["hvdtrain check"] = _Tracer(trace)
        loop.run()
    task = loop.state.task
    trace.numbers = plain_numbers(dict(task.named_modules()) | hooks)
    for name, value in task.state_dict().items():
        if torch.is_tensor(value) and value.dtype != torch.bool:
            trace.weights[name] = value.abs().nan_to_num().sum(dtype=torch.float64).item()
    return trace, task


class TrialAssembly(Assembly):
    """A run that does not rehearse by itself, and may take each step's microbatches backwards."""

    def __init__(self, job: Job, config: Config, folder: str, reverse: bool = False) -> None:
        activity.reset()
        # With no console, nothing is recorded.
        super().__init__(replace(job, console=None), replace(config, run=RunConfig(dir=folder)))
        self._reverse = reverse

    def warn_after_rehearsal(self, loop: Loop) -> None:
        pass

    def plan_to_follow(self) -> Plan:
        return _Reversed(self.data.plan) if self._reverse else self.data.plan


@dataclass
class _Reversed:
    plan: EpochPlan

    def steps(self, position: Position) -> Iterator[Step]:
        return (replace(s, microbatches=s.microbatches[::-1]) for s in self.plan.steps(position))

    def steps_left(self, position: Position) -> int | None:
        return self.plan.steps_left(position)

    def digest(self, position: Position) -> str:
        return self.plan.digest(position)


@dataclass
class _Tracer(Hook):
    trace: Trace

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        self.trace.losses[run.step] = metrics["loss"]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    logger = logging.getLogger("hvdtrain")
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(logging.INFO)
