"""One training step: this rank's microbatches, the sums over all ranks, one shared decision."""

import contextlib
import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdtrain.activity import activity
from hvdtrain.config.schema import Config
from hvdtrain.data.loader import Loaded
from hvdtrain.data.prefetcher import Prefetcher
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.monitor.clock import Clock
from hvdtrain.monitor.timings import Column
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Logged, Task, start_logging
from hvdtrain.training.compiling import compiled
from hvdtrain.training.logged import as_numbers, ratios
from hvdtrain.training.mean_check import warn_of_mean
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.outcome import (
    COUNT,
    LOSS,
    NON_FINITE_BUFFERS,
    OVERFLOWED,
    ROWS,
    SQUARE,
    UNREADABLE,
    Outcome,
    classify_step,
)
from hvdtrain.training.parallel import METHODS
from hvdtrain.training.parallel.bucket import make_buckets
from hvdtrain.training.parallel.buffers import Buffers
from hvdtrain.training.parallel.gradients import Gradients
from hvdtrain.training.precision import LossScale, autocast
from hvdtrain.training.weight_noise import noisy_weights

# Measuring a microbatch's gradient, for the noise scale, costs a pass over it.
_MEASURE_EVERY = 4


class Stepper:
    def __init__(self, task: Task, world: World, device: torch.device, config: Config) -> None:
        self._task, self._world, self.device, self._config = task, world, device, config
        train = config.train
        self.sync = METHODS[config.sync.method](world, config)
        self.clock = Clock(device, world)
        self._loss = compiled(task.loss, train.exact) if train.compile else task.loss
        self._parameters, self._trainable = list(task.parameters()), list[bool]()
        self._follow_freezing()
        self._logged: dict[int, tuple[Logged, Any]] = {}
        self._unchecked = True
        self.buffers = Buffers(task, world, train.exact)
        self.optimizer = ScheduledOptimizer(task, config.optim)
        self.loss_scale = LossScale() if train.precision == "fp16" else None

    def run(
        self,
        number: int,
        owners: list[int],
        batches: Prefetcher,
        rate: float,
        noise: float | None,
        requests: list[bool],
    ) -> Outcome:
        """Take step `number`, whose microbatches were dealt to the ranks in `owners`.

        Each of `requests` comes back true if it was true on any rank.
        """
        mine = [slot for slot, rank in enumerate(owners) if rank == self._world.rank]
        table = torch.zeros(len(ROWS), len(owners), dtype=torch.float64, device=self.device)
        measure = self.sync.shares_gradients and len(owners) > 1 and number % _MEASURE_EVERY == 0
        self._begin(len(owners))
        with self._noisy(noise, number):
            unreadable = self._work(mine, batches, table, measure)
        activity.enter("the gradient exchange")
        self.gradients.send_rest()
        if mine and not self.sync.shares_gradients:
            table[SQUARE, mine[0]] = self.gradients.squared_norm()
        flags = [*requests, any(logged for logged, _ in self._logged.values())]
        sums, square, scale = self._exchange(table, flags, batches if mine else None)
        *rows, used, (*asked, self._any_logged), timings, changed = sums

        if not self.sync.shares_gradients:  # as if all ranks' gradients pointed one way
            square = sum(rows[SQUARE]) * len(set(owners))
        outcome = classify_step(
            rows, math.sqrt(square) / scale, self._config.optim.skip_norm, self.loss_scale
        )
        outcome.requests = list(map(bool, asked))
        outcome.timings = np.reshape(timings, (self._world.size, -1))
        if measure and not outcome.skipped:
            outcome.squares = [
                pair for pair in zip(rows[COUNT], rows[SQUARE], strict=True) if pair[1]
            ]
        if any(rows[UNREADABLE]):
            for theirs in self._world.gather(unreadable):
                outcome.unreadable |= theirs

        activity.enter("the optimizer")
        if outcome.skipped:
            self.buffers.restore()
        else:
            self.buffers.apply(len(owners), changed)
            if self.sync.shares_gradients:
                self.optimizer_step(number, rate, outcome.count * scale, outcome.grad_norm, used)
            elif count := sum(rows[COUNT][slot] for slot in mine) * scale:
                norm = math.sqrt(rows[SQUARE][mine[0]]) / count
                self.optimizer_step(number, rate, count, norm, self.gradients.used)
        self.clock.lap(Column.OPTIMIZER)
        if not self.sync.shares_gradients:
            self.sync.after_step(self.gradients.buckets)
            self.clock.lap(Column.EXCHANGE)
        return outcome

    def average_weights(self) -> None:
        """Make the replicas equal, where `sync` lets them part."""
        self.clock.lap(Column.OTHER)
        self.sync.average_weights(self.gradients.buckets)
        self.clock.lap(Column.EXCHANGE)

    def logged_values(self) -> dict[str, float]:
        """Return what the task logged in the last step, over all ranks. All must call this."""
        if not self._any_logged:
            return {}
        mine = {slot: as_numbers(*entry) for slot, entry in self._logged.items()}
        return ratios(self._world.gather(mine))

    def probe_memory(self, loaded: Loaded) -> None:
        """Run a microbatch with the memory of a real step in use, and leave no trace."""
        ballast = torch.zeros(self.optimizer.bytes_to_come(), dtype=torch.uint8, device=self.device)
        self._follow_freezing()
        self.gradients.begin_step(1, 1.0)
        self.buffers.remember()
        self._microbatch(loaded, torch.zeros(len(ROWS), 1, device=self.device), 0, False, False)
        self.buffers.restore()
        del ballast

    def _begin(self, microbatches: int) -> None:
        self._follow_freezing()
        self._logged.clear()
        self.sync.before_step(self.gradients.buckets)
        self.gradients.begin_step(microbatches, self.loss_scale.value if self.loss_scale else 1.0)
        self.buffers.remember()

    def _noisy(self, noise: float | None, step: int) -> contextlib.AbstractContextManager[None]:
        if not noise:
            return contextlib.nullcontext()
        return noisy_weights(self._task, noise, derive(self._config.seed, "weight noise", step))

    def _follow_freezing(self) -> None:
        """Make the buckets, and again whenever a hook has frozen or unfrozen parameters."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable != self._trainable or not trainable:
            if self._trainable:
                self.sync.average_weights(self.gradients.buckets)
                self.gradients.close()
            train, self._trainable = self._config.train, trainable
            size = train.bucket_megabytes(self.device.type == "cuda")
            buckets = make_buckets(self._task.named_parameters(), size, train.exact)
            self.gradients: Gradients = Gradients(buckets, self.sync.send)

    def _work(
        self, mine: list[int], batches: Prefetcher, table: Tensor, measure: bool
    ) -> dict[int, str]:
        """Run this rank's microbatches. Returns the examples that could not be read."""
        unreadable: dict[int, str] = {}
        self.clock.lap(Column.OTHER)
        for slot in mine:
            if slot != mine[0]:
                self.buffers.restore()
            activity.enter("loading data")
            loaded = batches.take()
            self.clock.lap(Column.DATA)
            self.clock.count_microbatch(loaded.seconds, loaded.processor_seconds)
            if loaded.unreadable:
                unreadable |= loaded.unreadable
                table[UNREADABLE, slot].fill_(1)
            if len(loaded.unreadable) < len(loaded.microbatch.examples):
                self._microbatch(loaded, table, slot, slot == mine[-1], measure and slot == mine[0])
        activity.examples = None
        return unreadable

    def _microbatch(
        self, loaded: Loaded, table: Tensor, slot: int, last: bool, measure: bool
    ) -> None:
        config, microbatch = self._config, loaded.microbatch
        activity.enter("the forward pass")
        reseed(derive(config.seed, "forward", microbatch.epoch, microbatch.number), self.device)
        logged = start_logging(self._task)
        with autocast(config.train.precision, self.device):
            loss, count = _checked(self._task, self._loss(loaded.batch))
        # Activation checkpointing runs parts again in backward, which must not log twice.
        self._logged[slot] = (logged.copy(), count)
        if self._unchecked and len(microbatch.examples) > 1:
            self._unchecked = False
            warn_of_mean(self._task, loss, count, len(microbatch.examples))
        self.clock.lap(Column.FORWARD)
        activity.enter("the backward pass")
        self.gradients.overflowed.clear()
        if loss.requires_grad:
            square = self.gradients.backward(loss, last and config.train.overlap, measure)
            if square is not None:
                table[SQUARE, slot] = square
        table[LOSS, slot] = loss.detach()
        # Assigning a number would copy it from the host, and wait for the GPU to do so.
        if torch.is_tensor(count) and count.device == table.device:
            table[COUNT, slot] = count
        else:
            table[COUNT, slot].fill_(float(count))
        non_finite = self.buffers.collect(first=slot == 0, terms=table.shape[1])
        for row, flags in (
            (NON_FINITE_BUFFERS, non_finite),
            (OVERFLOWED, self.gradients.overflowed),
        ):
            if flags:
                table[row, slot] = torch.stack(flags).any()
        self.clock.lap(Column.BACKWARD)

    def _exchange(
        self, table: Tensor, requests: list[bool], batches: Prefetcher | None
    ) -> tuple[list[list[float]], float, float]:
        """Finish all sums, with the step's only read from the device.

        Returns the control tensor's parts, the gradient's squared norm, and its scale.
        """
        world, gradients = self._world, self.gradients
        timings = np.zeros((world.size, len(Column)))
        timings[world.rank] = self.clock.last
        known = torch.from_numpy(np.concatenate([gradients.used, requests, timings.ravel()]))
        if self.device.type == "cuda":
            known = known.pin_memory().to(self.device, non_blocking=True)
        changed = [flag[None] for flag in self.buffers.send()]
        control = torch.cat([table.view(-1), known, *changed])
        handle = world.start_sum(control, "control")
        self.clock.lap(Column.OTHER)
        if batches:
            batches.look_ahead()
            self.clock.lap(Column.DATA)
            activity.enter("the gradient exchange")
        for_sync = self.sync.receive(gradients.buckets)
        self.buffers.receive()
        world.wait(handle)
        self.clock.lap(Column.EXCHANGE)

        scale = gradients.settle()
        extras = torch.stack([gradients.squared_norm(), *for_sync])
        values = torch.cat([control, extras]).tolist()
        self.clock.end_cycle()
        activity.on_device.clear()
        lengths = [*(table.shape[1] for _ in ROWS), len(gradients.used), len(requests)]
        edges = [0, *itertools.accumulate([*lengths, timings.size, len(changed)])]
        square, *numbers = values[edges[-1] :]
        if self.sync.retry_overflow(gradients.buckets, numbers):
            square = gradients.squared_norm().item()
        return [values[start:end] for start, end in itertools.pairwise(edges)], square, scale

    def optimizer_step(
        self, number: int, rate: float, divisor: float, norm: float, used: Iterable[float]
    ) -> None:
        """Turn the sums into the clipped mean gradient, in one pass, and follow it."""
        optim, factor = self._config.optim, 1 / divisor
        if optim.clip_norm:
            factor *= min(1.0, optim.clip_norm / (norm + 1e-6))
        for bucket in self.gradients.buckets:
            bucket.flat.mul_(factor)
            if optim.clip_value:
                bucket.flat.clamp_(-optim.clip_value, optim.clip_value)
        self.gradients.hand_over(used)
        if not self.optimizer.fused:  # those draw no random numbers
            reseed(derive(self._config.seed, "optimizer", number), self.device)
        self.optimizer.step(rate)


def _checked(task: Task, result: Any) -> tuple[Tensor, Any]:
    if isinstance(result, tuple | list) and len(result) == 2:
        loss, count = result
        if torch.is_tensor(count) and count.numel() == 1:
            count = count.detach().reshape(())
        if torch.is_tensor(loss) and loss.numel() == 1 and getattr(count, "ndim", 0) == 0:
            return loss.reshape(()), count if torch.is_tensor(count) else float(count)
    raise UsageError(
        f"{type(task).__name__}.loss must return (summed loss, count), each one number, as in: "
        "return F.cross_entropy(logits, labels, reduction='sum'), len(labels)"
    )
