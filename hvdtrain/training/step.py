"""One training step. For each phase: its rounds, the sums over all ranks, a decision, an update."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from hvdtrain.activity import activity, phase
from hvdtrain.data.loader import LoaderOptions
from hvdtrain.data.prefetcher import Prefetcher
from hvdtrain.data.reading import LoadedBatch
from hvdtrain.data.transfer import copied
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.monitor.clock import Clock
from hvdtrain.text import some
from hvdtrain.training.control import Control, Decision, Totals, classify_step
from hvdtrain.training.objective import Objective
from hvdtrain.training.optim.ema import Average
from hvdtrain.training.optim.loss_scale import LossScale
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel.buffers import Buffers
from hvdtrain.training.parallel.interface import Parallel
from hvdtrain.training.progress import Progress
from hvdtrain.training.selection import Selection, in_no_phase, toggled, trainable
from hvdtrain.training.step_batches import StepBatches
from hvdtrain.training.stream import AssignedStep
from hvdtrain.training.triggers import PauseOrSaveRequests
from hvdtrain.training.weight_noise import WeightNoise


@dataclass
class TrainPhase:
    """A loss, by the task's `method`, and what follows it. A run without `phases` has one."""

    name: str
    method: str
    every: int
    selection: Selection
    objective: Objective
    parallel: Parallel
    optimizer: ScheduledOptimizer
    loss_scale: LossScale


class PhaseResult(NamedTuple):
    decision: Decision
    totals: Totals


@dataclass
class StepResult:
    """The same on every rank. `decision` has the main phase's figures, and any phase's fault."""

    decision: Decision
    totals: Totals
    # Those that ran, by name.
    phases: dict[str, PhaseResult]
    # Each is true if it was true on any rank.
    requests: PauseOrSaveRequests
    # Each rank's row of the clock, for the step before this one.
    timings: np.ndarray
    # Why each example that could not be read could not, by index.
    unreadable: dict[int, str]


@dataclass
class TrainStep:
    """The `main` phase is the one whose loss is the run's."""

    world: World
    loader_options: LoaderOptions
    phases: list[TrainPhase]
    main: TrainPhase
    buffers: Buffers
    average: Average | None
    weight_noise: WeightNoise
    clock: Clock

    def run(
        self,
        step: AssignedStep,
        prefetcher: Prefetcher,
        progress: Progress,
        requests: PauseOrSaveRequests,
    ) -> StepResult:
        batches = StepBatches(prefetcher, self.loader_options, self.clock)
        results: dict[str, PhaseResult] = {}
        due = self._due(step.number)
        for each in due:
            control = self._begin(each, len(step.microbatches))
            with each.optimizer.at_gradient_point(), self.weight_noise.applied(progress):
                self._run_objective(each, step, batches, control)

            with phase("the gradient exchange", "exchange"):
                self._send(each, control, requests)
                if step.slots:
                    prefetcher.prefetch()  # while the sums travel
                each.parallel.reduce()
                self.buffers.receive()
                control.wait()
            totals = self._read(each, control, is_first=not results)

            with phase("the optimizer", "optimizer"):
                decision = self._decide_and_update(each, totals, progress)
            each.parallel.end()
            results[each.name] = PhaseResult(decision, totals)
            if decision.is_bad:
                break
        if self.average and not all(result.decision.skipped for result in results.values()):
            with phase("the optimizer", "optimizer"):
                self.average.update(step.number - progress.skipped)
        return self._gather_result(due[0], results)

    @property
    def repeats_batches(self) -> bool:
        return len(self.phases) > 1 or not self.main.objective.is_local

    def probe_memory(self, loaded: LoadedBatch, spare_bytes: int) -> None:
        """Run a microbatch with the memory of a real step in use, and `spare_bytes` more."""
        size = sum(each.optimizer.unallocated_bytes() for each in self.phases) + spare_bytes
        optimizer_state = torch.zeros(size, dtype=torch.uint8, device=self.loader_options.device)
        for each in self._due(0):
            own = replace(loaded, batches=copied(loaded.batches)) if self.phases[1:] else loaded
            each.objective.probe(own, self._begin(each, 1))
        del optimizer_state

    def equalize_weights(self) -> None:
        for each in self.phases:
            each.parallel.equalize_weights()

    def prepare_save(self) -> None:
        for each in self.phases:
            each.parallel.prepare_save()

    @contextlib.contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        # Ranks see different examples, so whatever an evaluation does to buffers is undone.
        self.buffers.snapshot()
        with self.average.in_place_of_weights() if self.average else contextlib.nullcontext():
            yield
        self.buffers.restore()

    @contextlib.contextmanager
    def weights_kept(self) -> Iterator[None]:
        """Between steps: undo whatever a block with no backward pass does to the weights."""
        with contextlib.ExitStack() as stack:
            for each in self._due(0):
                stack.enter_context(each.parallel.weights_kept())
            yield

    @contextlib.contextmanager
    def as_if_whole(self) -> Iterator[None]:
        """Show a hook the model and the optimizers as they would be unsharded."""
        with contextlib.ExitStack() as stack:
            for each in self.phases:
                stack.enter_context(each.optimizer.as_hooks_see_it())
            with self.main.parallel.as_if_whole():  # which answers for all phases
                yield

    def check_untouched(self, who: str) -> None:
        """Refuse what a hook may do to the model or an optimizer, and a step would not follow."""
        for each in self.phases:
            each.optimizer.check_untouched(who)
        if self.main.name and (names := in_no_phase([each.selection for each in self.phases])):
            raise UsageError(
                f"{who} has unfrozen {some(names, 4)}, which no phase trains. Add them to "
                "phases.NAME.params, which may name frozen parameters too."
            )

    def _due(self, number: int) -> list[TrainPhase]:
        """A hook may freeze all that a phase trains, but not all that a step does."""
        if len(self.phases) == 1:
            return self.phases
        due = [each for each in self.phases if number % each.every == 0]
        return [each for each in due if not each.selection.is_frozen()] or due

    def _begin(self, each: TrainPhase, microbatches: int) -> Control:
        control = Control(microbatches, self.world, self.loader_options.device, each.name)
        each.objective.begin(each.loss_scale.value)
        each.parallel.begin(control, each.loss_scale.value)
        self.buffers.snapshot()
        return control

    def _run_objective(
        self, each: TrainPhase, step: AssignedStep, batches: StepBatches, control: Control
    ) -> None:
        task = each.selection.task
        before = trainable(task) if len(self.phases) > 1 else None
        with each.objective.compiler.blocks_compiled():
            each.objective.run(step, batches, control)
        if before is not None and (problem := toggled(task, each.method, before)):
            raise UsageError(problem)

    def _send(self, each: TrainPhase, control: Control, requests: PauseOrSaveRequests) -> None:
        timings = np.zeros((self.world.size, len(self.clock.last)))
        timings[self.world.rank] = self.clock.last
        control.add_host("timings", timings.ravel())
        control.add_host("requests", requests)
        each.objective.send(control)
        self.buffers.send(control)
        control.send()

    def _read(self, each: TrainPhase, control: Control, is_first: bool) -> Totals:
        with phase("reading the step's results"):
            totals = control.read()
            if is_first:
                self.clock.end_step()
        activity.examples_in_flight.clear()
        each.objective.raise_shared_error(totals)
        return totals

    def _decide_and_update(self, each: TrainPhase, totals: Totals, progress: Progress) -> Decision:
        parallel, optimizer, loss_scale = each.parallel, each.optimizer, each.loss_scale
        norm = parallel.gradient_norm(totals)
        decision = classify_step(totals, norm, optimizer.skip_norm, loss_scale.can_lower)
        if not each.objective.is_local:
            decision.bad_microbatches = []  # one bad row spoils every microbatch's gradient
        loss_scale.update(decision.skipped)
        optimizer.set_lr(progress)
        if decision.skipped:
            self.buffers.restore()
        else:
            self.buffers.apply(totals)
            parallel.update(optimizer, totals, decision.grad_norm)
        return decision

    def _gather_result(self, first: TrainPhase, results: dict[str, PhaseResult]) -> StepResult:
        totals, last = results[first.name].totals, [*results.values()][-1].decision
        requests = PauseOrSaveRequests(*map(bool, totals["requests"]))
        timings = np.reshape(totals["timings"], (self.world.size, -1))
        unreadable = first.objective.unreadable(totals)
        left_out = PhaseResult(Decision(math.nan, 0, math.nan), totals)
        decision, totals = results.get(self.main.name, left_out)
        # A phase with a count of zero sits the step out, which is skipped only if all do.
        is_skipped = last.is_bad or all(result.decision.skipped for result in results.values())
        skipped = last.skipped if is_skipped else None
        decision = replace(decision, skipped=skipped, bad_microbatches=last.bad_microbatches)
        return StepResult(decision, totals, results, requests, timings, unreadable)
