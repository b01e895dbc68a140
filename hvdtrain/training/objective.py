"""What a phase minimises: a loss with a forward and a backward pass for each microbatch."""

from collections.abc import Callable
from typing import Any

import torch

from hvdtrain.activity import activity, phase
from hvdtrain.adapter import Adapter, note_batch_index
from hvdtrain.config.schema import TrainConfig
from hvdtrain.data.reading import LoadedBatch
from hvdtrain.distributed.advice import gpu_fault, with_advice
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.errors import JobError
from hvdtrain.media import Media
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Logged, Task, start_logging
from hvdtrain.training.compiling import Compiler
from hvdtrain.training.control import Control, Totals
from hvdtrain.training.logged import as_numbers, ratios
from hvdtrain.training.losses import checked_loss
from hvdtrain.training.parallel.buffers import Buffers
from hvdtrain.training.parallel.interface import Parallel
from hvdtrain.training.precision import autocast
from hvdtrain.training.step_batches import StepBatches
from hvdtrain.training.stream import AssignedStep
from hvdtrain.training.task_media import MediaCollector, MediaInterval


class Objective:
    """`method` is the task's that takes a batch, and `name` the phase's, if it has one."""

    # Whether each microbatch has a loss of its own.
    is_local = True

    def __init__(
        self,
        task: Task,
        method: str,
        name: str,
        train: TrainConfig,
        seed: int,
        world: World,
        device: torch.device,
        parallel: Parallel,
        buffers: Buffers,
        compiler: Compiler,
    ) -> None:
        self._task, self._precision, self._seed = task, train.precision, seed
        self._method, self._name, self._world, self._device = method, name, world, device
        self._parallel, self._buffers = parallel, buffers
        self._function = getattr(task, method)
        self.compiler = compiler
        if compiler.is_whole and isinstance(task, Adapter):
            task.compile_step(compiler.compiled)
        elif compiler.is_whole:
            self._function = compiler.compiled(self._function)
        self._of_phase = f" of the phase {name}" if name else ""
        # All ranks then learn of an error in the forward pass, and can go on to another run.
        self.shares_errors = False
        self.media_interval = MediaInterval(1)
        self.begin(1.0)

    def begin(self, loss_scale: float) -> None:
        """Forget the step before."""
        self._logged: dict[tuple[int, int], tuple[Logged, Any]] = {}
        self._unreadable: dict[int, str] = {}
        self._media = MediaCollector(self.media_interval.unwanted(activity.step))
        self._error, self._loss_scale = "", loss_scale

    def run(self, step: AssignedStep, batches: StepBatches, control: Control) -> None:
        """Add this rank's gradients to the step's, and write their figures in `control`."""
        for number, slot in enumerate(step.rounds, 1):
            with self._parallel.round(last=number == len(step.rounds)):
                if slot is not None:
                    note_batch_index(self._task, step.turn(slot))
                    self._run_microbatch(batches.take(slot), slot, control, step.records_norm(slot))

    def probe(self, loaded: LoadedBatch, control: Control) -> None:
        """Use as much memory as `run` would for that microbatch, without the other ranks."""
        with self._parallel.round(last=False):
            self._run_microbatch(loaded, 0, control, record_norm=False)

    def send(self, control: Control) -> None:
        control.add_host("logged", [any(logged for logged, _ in self._logged.values())])
        control.add_host("media", [bool(self._media.found)])
        control.add_host("failed", [bool(self._error)])

    def raise_shared_error(self, totals: Totals) -> None:
        if any(totals["failed"]):
            rank, error = next(
                (r, e) for r, e in enumerate(self._world.allgather(self._error)) if e
            )
            place = f"at step {activity.step}, in the forward pass{self._of_phase}"
            raise SharedError(f"The task on {self._world.name(rank)} failed {place}.\n{error}")

    def logged_values(self, totals: Totals) -> dict[str, float]:
        """Return what the task logged in the last step, over all ranks. All must call this."""
        if not any(totals["logged"]):
            return {}
        mine = {place: as_numbers(*entry) for place, entry in self._logged.items()}
        return ratios(self._world.allgather(mine))

    def logged_media(self, totals: Totals) -> list[Media]:
        """Return the text and images that are kept from the last step. All must call this."""
        return self._media.gather(self._world, MediaInterval.PREFIX) if any(totals["media"]) else []

    def unreadable(self, totals: Totals) -> dict[int, str]:
        """Return the last step's unreadable examples, over all ranks. All must call this."""
        by_rank = self._world.allgather(self._unreadable) if any(totals["unreadable"]) else []
        return {index: reason for theirs in by_rank for index, reason in theirs.items()}

    def _run_microbatch(
        self, loaded: LoadedBatch, slot: int, control: Control, record_norm: bool
    ) -> None:
        self._note_unreadable(loaded, slot, control)
        for piece in range(len(loaded.pieces)):
            with phase(f"the forward pass{self._of_phase}", "forward"):
                try:
                    result, logged = self._forward(loaded, piece)
                    loss, count = checked_loss(self._task, result, self._method)
                except Exception as error:
                    return self._share_or_raise(error, loaded.names)
                self._logged[slot, piece] = (logged, count)
            with phase(f"the backward pass{self._of_phase}", "backward"):
                control.add_to_slot("count", slot, count)
                self._parallel.backward(loss, slot, record_norm, piece == len(loaded.pieces) - 1)
                control.add_to_slot("loss", slot, loss.detach())
                self._buffers.accumulate(slot, piece, loaded.share(piece), control)
        activity.examples = ""

    def _note_unreadable(self, loaded: LoadedBatch, slot: int, control: Control) -> None:
        if loaded.unreadable:
            self._unreadable |= loaded.unreadable
            control.add_to_slot("unreadable", slot, 1)

    def _forward(self, loaded: LoadedBatch, piece: int) -> tuple[Any, Logged]:
        if self._logged:  # an earlier forward pass has changed them
            self._buffers.restore()
        # Seeded by its place in the plan, so dropout is the same on whichever rank runs it.
        place = loaded.microbatch.place(piece)
        return self._call(self._function, loaded.batches[piece], "forward", *place)

    def _call(
        self, function: Callable[[Any], Any], given: Any, purpose: str, *place: int
    ) -> tuple[Any, Logged]:
        reseed(derive(self._seed, f"{purpose} {self._name}".rstrip(), *place), self._device)
        logged = start_logging(self._task)
        listening = self._media.listening(self._task, purpose, *place)
        with listening, autocast(self._precision, self._device):
            result = function(given)
        # Activation checkpointing runs parts again in backward, which must not log twice.
        return result, logged.copy()

    def _share_or_raise(self, error: Exception, examples: str) -> None:
        if not self.shares_errors or isinstance(error, JobError) or gpu_fault():
            raise error
        self._error = f"Examples in hand: {examples}\n{with_advice(error)}"
