"""One training step: each round's microbatch, the sums over all ranks, one decision, the update."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from hvdtrain.activity import activity, phase
from hvdtrain.data.prefetcher import Prefetcher
from hvdtrain.data.reading import LoadedBatch
from hvdtrain.distributed.world import World
from hvdtrain.monitor.clock import Clock
from hvdtrain.training.control import Control, Decision, Totals, classify_step
from hvdtrain.training.objective import Objective
from hvdtrain.training.optim.ema import Average
from hvdtrain.training.optim.loss_scale import LossScale
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel.buffers import Buffers
from hvdtrain.training.parallel.interface import Parallel
from hvdtrain.training.progress import Progress
from hvdtrain.training.stream import AssignedStep
from hvdtrain.training.triggers import PauseOrSaveRequests
from hvdtrain.training.weight_noise import WeightNoise


@dataclass
class StepResult:
    """The same on every rank."""

    decision: Decision
    totals: Totals
    # Each is true if it was true on any rank.
    requests: PauseOrSaveRequests
    # Each rank's row of the clock, for the step before this one.
    timings: np.ndarray
    # Why each example that could not be read could not, by index.
    unreadable: dict[int, str]


@dataclass
class TrainStep:
    world: World
    device: torch.device
    objective: Objective
    parallel: Parallel
    buffers: Buffers
    optimizer: ScheduledOptimizer
    loss_scale: LossScale
    average: Average | None
    weight_noise: WeightNoise
    clock: Clock

    def run(
        self,
        step: AssignedStep,
        batches: Prefetcher,
        progress: Progress,
        requests: PauseOrSaveRequests,
    ) -> StepResult:
        parallel, optimizer, loss_scale = self.parallel, self.optimizer, self.loss_scale
        control = self._begin(len(step.microbatches))
        with optimizer.at_gradient_point(), self.weight_noise.applied(progress):
            for number, slot in enumerate(step.rounds, 1):
                with parallel.round(last=number == len(step.rounds)):
                    if slot is not None:
                        self.objective.run(
                            self._take(batches), slot, control, step.records_norm(slot)
                        )

        with phase("the gradient exchange", "exchange"):
            self._send(control, requests)
            if step.slots:
                batches.prefetch()  # while the sums travel
            parallel.reduce()
            self.buffers.receive()
            control.wait()
        totals = self._read(control)

        with phase("the optimizer", "optimizer"):
            norm = parallel.gradient_norm(totals)
            decision = classify_step(totals, norm, optimizer.skip_norm, loss_scale.can_lower)
            loss_scale.update(decision.skipped)
            optimizer.set_lr(progress)
            if decision.skipped:
                self.buffers.restore()
            else:
                self.buffers.apply(totals)
                parallel.update(optimizer, totals, decision.grad_norm)
                if self.average:
                    self.average.update(step.number - progress.skipped)
        parallel.end()
        return self._gather_result(decision, totals)

    def probe_memory(self, loaded: LoadedBatch, spare_bytes: int) -> None:
        """Run a microbatch with the memory of a real step in use, and `spare_bytes` more."""
        control, size = self._begin(1), self.optimizer.unallocated_bytes() + spare_bytes
        optimizer_state = torch.zeros(size, dtype=torch.uint8, device=self.device)
        with self.parallel.round(last=False):
            self.objective.run(loaded, 0, control, record_norm=False)
        del optimizer_state

    @contextlib.contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        # Ranks see different examples, so whatever an evaluation does to buffers is undone.
        self.buffers.snapshot()
        with self.average.in_place_of_weights() if self.average else contextlib.nullcontext():
            yield
        self.buffers.restore()

    @contextlib.contextmanager
    def as_if_whole(self) -> Iterator[None]:
        """Show a hook the model and the optimizer as they would be unsharded."""
        with self.optimizer.as_hooks_see_it(), self.parallel.as_if_whole():
            yield

    def _begin(self, microbatches: int) -> Control:
        control = Control(microbatches, self.world, self.device)
        self.objective.begin()
        self.parallel.begin(control, self.loss_scale.value)
        self.buffers.snapshot()
        return control

    def _take(self, batches: Prefetcher) -> LoadedBatch:
        loaded = batches.take()
        self.clock.count_microbatch(loaded.seconds, loaded.processor_seconds)
        return loaded

    def _send(self, control: Control, requests: PauseOrSaveRequests) -> None:
        timings = np.zeros((self.world.size, len(self.clock.last)))
        timings[self.world.rank] = self.clock.last
        control.add_host("timings", timings.ravel())
        control.add_host("requests", requests)
        self.objective.send(control)
        self.buffers.send(control)
        control.send()

    def _read(self, control: Control) -> Totals:
        with phase("reading the step's results"):
            totals = control.read()
            self.clock.end_step()
        activity.examples_in_flight.clear()
        self.objective.raise_shared_error(totals)
        return totals

    def _gather_result(self, decision: Decision, totals: Totals) -> StepResult:
        requests = PauseOrSaveRequests(*map(bool, totals["requests"]))
        timings = np.reshape(totals["timings"], (self.world.size, -1))
        return StepResult(decision, totals, requests, timings, self.objective.unreadable(totals))
