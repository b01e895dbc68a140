"""Fit the config's phases to a task: each one's loss, parameters, schedule and optimizer."""

import logging
from dataclasses import dataclass, replace

from torch.optim import Optimizer

from hvdtrain.adapter import Adapter
from hvdtrain.config.phases import Phase, phases_of
from hvdtrain.config.schema import Config
from hvdtrain.data.plan import EpochPlan
from hvdtrain.errors import UsageError
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.layout import Layout
from hvdtrain.training.losses import JOINT, loss_methods
from hvdtrain.training.optim.adopted import AdoptedOptimizer, config_beside
from hvdtrain.training.optim.groups import Group
from hvdtrain.training.optim.lr_schedule import LrSchedule
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.selection import Selection, in_no_phase

log = logging.getLogger(__name__)


@dataclass
class FittedPhase:
    """`own` is the optimizer that the model has made, if it has. `steps` is the run's length."""

    task: Task
    phase: Phase
    method: str
    selection: Selection
    schedule: LrSchedule
    steps: int
    own: Optimizer | None

    def optimizer(self, layout: Layout, groups: list[Group] | None) -> ScheduledOptimizer:
        given = self.task, self.phase.config, self.schedule, self.steps, layout, groups
        try:
            if self.own:
                return AdoptedOptimizer(self.own, *given, self.selection)
            return ScheduledOptimizer(*given, self.selection)
        except UsageError as error:
            raise UsageError(self.phase.about(str(error))) from error

    def describe(self) -> str:
        name, every, rate = self.phase.name, self.phase.settings.every, self.schedule.describe_rate
        if self.own:
            factor = self.schedule.peak_factor
            scaled = f", times {factor:.4g} for the global batch" if factor != 1 else ""
            return f"Learning rate: that of the model's own {type(self.own).__name__}{scaled}"
        if not name:
            return f"Learning rate: {rate()}"
        count = sum(p.numel() for p in self.selection.parameters() if p.requires_grad)
        optimizer = self.phase.config.optim._target_.rpartition(".")[2]
        when = f", every {every} steps" * (every > 1)
        trained = f"{count:,} parameters with {optimizer}{when}"
        return f"Phase {name}: {self.method} trains {trained}. Learning rate: {rate()}"


def fit_phases(
    task: Task, config: Config, plan: EpochPlan, per_step: int, steps: int
) -> list[FittedPhase]:
    microbatches, methods, fitted = len(plan.epoch(0)), loss_methods(type(task), config), []
    if JOINT in methods.values() and plan.has_sizes and plan.batch.by_length is None:
        # Its class was not known when the plan was made, since the config names a function.
        raise UsageError(
            f"{type(task).__name__} has a joint loss, but each step would hold only examples of "
            "similar length. Set batch.by_length=false, or batch.by_length=true if that is meant."
        )
    own = None
    if isinstance(task, Adapter):
        own = task.attach(config.to_dict(), steps, -(-microbatches // per_step))
    for phase in phases_of(config):
        selection = Selection.matching(task, phase.name, phase.settings.params)
        if own:
            phase = replace(phase, config=config_beside(own, config))
            selection = _selection_of(own, task)
        elif phase.name and selection.is_frozen():
            raise UsageError(
                f"The constructor freezes all of phases.{phase.name}.params. Remove the phase, or "
                "if they are to be unfrozen later, freeze them in a hook's on_start."
            )
        schedule = LrSchedule.of(phase.config, per_step, plan.length, microbatches)
        fitted.append(
            FittedPhase(task, phase, methods[phase.name], selection, schedule, steps, own)
        )
    if not own and (names := in_no_phase([each.selection for each in fitted])):
        raise UsageError(
            f"No phase trains {some(names, 4)}. Add them to the params of a phase, or freeze them "
            "with requires_grad_(False)."
        )
    return fitted


def describe_phases(phases: list[FittedPhase]) -> str:
    lines = [phases[0].schedule.describe_batch(), *(each.describe() for each in phases)]
    if any(each.method == JOINT for each in phases):
        lines.insert(1, f"{JOINT} sees all examples of a step together.")
    return "\n".join(lines)


def _selection_of(optimizer: Optimizer, task: Task) -> Selection:
    chosen = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if strangers := chosen - set(task.parameters()):
        shape = min(list(tensor.shape) for tensor in strangers)
        raise UsageError(
            f"The model's optimizer has a tensor of the shape {shape} that is not among its "
            "parameters, so it would be neither trained nor saved. Make it an nn.Parameter."
        )
    selection = Selection(task, "", chosen)
    if names := selection.left_out():
        log.info(f"The model's optimizer leaves out {some(names, 4)}, which stay as they are.")
    return selection
