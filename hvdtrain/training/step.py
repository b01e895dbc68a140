"""One training step: this rank's microbatches, the sums over all ranks, one shared decision."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hvdtrain.activity import activity
from hvdtrain.cluster.world import World
from hvdtrain.config.schema import Config
from hvdtrain.data.loader import Loaded
from hvdtrain.errors import UsageError
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Logged, Task, start_logging
from hvdtrain.training.buffers import Buffers
from hvdtrain.training.gradients import Gradients
from hvdtrain.training.logged import as_numbers, ratios
from hvdtrain.training.mean_check import warn_of_mean
from hvdtrain.training.optimizer import Optimization
from hvdtrain.training.precision import LossScale, autocast
from hvdtrain.training.weight_noise import disturbed

# Rows of the step's table. Each microbatch has a column that one rank writes, so sums are exact.
LOSS, COUNT, SPOILT_BUFFERS, UNFIT_GRADIENT, UNREADABLE = ROWS = range(5)


@dataclass
class Outcome:
    """What a step came to; the same on every rank.

    `skipped` is None, or why: 'empty', 'overflow' (the loss scale absorbs it), 'norm' (over
    `optim.skip_norm`), or what was not finite. `culprits` are the microbatches at fault, by place.
    """

    loss: float
    count: float
    grad_norm: float
    requests: list[bool]
    skipped: str | None = None
    culprits: list[int] = field(default_factory=list)
    unreadable: dict[int, str] = field(default_factory=dict)


class Stepper:
    def __init__(self, task: Task, world: World, device: torch.device, config: Config) -> None:
        self._task, self._world, self._device, self._config = task, world, device, config
        train = config.train
        self._parameters, self._trainable = list(task.parameters()), list[bool]()
        self._follow_freezing()
        self._logged: dict[int, tuple[Logged, Any]] = {}
        self._unchecked = True
        self.buffers = Buffers(task, world, train.exact)
        self.optimization = Optimization(task, config.optim)
        self.loss_scale = LossScale() if train.precision == "fp16" else None

    def run(
        self,
        number: int,
        owners: list[int],
        batches: Iterator[Loaded],
        rate: float,
        noise: float | None,
        requests: list[bool],
    ) -> Outcome:
        """Take step `number`, whose microbatches were dealt to the ranks in `owners`.

        Each of `requests` comes back true if it was true on any rank.
        """
        mine = [slot for slot, rank in enumerate(owners) if rank == self._world.rank]
        table = torch.zeros(len(ROWS), len(owners), dtype=torch.float64, device=self._device)
        unreadable: dict[int, str] = {}
        self._follow_freezing()
        self._logged.clear()
        self.gradients.begin_step(len(owners), self.loss_scale.value if self.loss_scale else 1.0)
        self.buffers.remember()
        with self._noisy(noise, number):
            for slot in mine:
                if slot != mine[0]:
                    self.buffers.restore()
                activity.enter("loading data")
                loaded = next(batches)
                if loaded.unreadable:
                    unreadable |= loaded.unreadable
                    table[UNREADABLE, slot] = 1
                if len(loaded.unreadable) < len(loaded.microbatch.examples):
                    self._microbatch(loaded, table, slot, last=slot == mine[-1])
        activity.examples = None

        activity.enter("the gradient exchange")
        flags = [*requests, any(logged for logged, _ in self._logged.values())]
        rows, used, (*asked, self._any_logged), changed, norm, scale = self._exchange(table, flags)
        outcome = self._judge(rows, norm, asked)
        if any(rows[UNREADABLE]):
            for theirs in self._world.gather(unreadable):
                outcome.unreadable |= theirs
        if outcome.skipped:
            self.buffers.restore()
            return outcome

        activity.enter("the optimizer")
        self.buffers.apply(len(owners), changed)
        self._normalise(outcome, scale)
        self.gradients.hand_over(used)
        reseed(derive(self._config.seed, "optimizer", number), self._device)
        self.optimization.step(rate)
        return outcome

    def logged_values(self) -> dict[str, float]:
        """Return what the task logged in the last step, over all ranks. All must call this."""
        if not self._any_logged:
            return {}
        mine = {slot: as_numbers(*entry) for slot, entry in self._logged.items()}
        return ratios(self._world.gather(mine))

    def _noisy(self, noise: float | None, step: int) -> contextlib.AbstractContextManager[None]:
        if not noise:
            return contextlib.nullcontext()
        return disturbed(self._task, noise, derive(self._config.seed, "weight noise", step))

    def _follow_freezing(self) -> None:
        """Make the buckets, and again whenever a hook has frozen or unfrozen parameters."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable != self._trainable or not trainable:
            if self._trainable:
                self.gradients.close()
            train, self._trainable = self._config.train, trainable
            size = (train.bucket_mb or (25 if self._device.type == "cuda" else 4)) * 2**20
            named = self._task.named_parameters()
            self.gradients: Gradients = Gradients(named, self._world, size, train.exact)

    def rehearse(self, loaded: Loaded) -> None:
        """Run a microbatch with the memory of a real step in use, and leave no trace."""
        ballast = torch.zeros(
            self.optimization.bytes_to_come(), dtype=torch.uint8, device=self._device
        )
        self._follow_freezing()
        self.gradients.begin_step(1, 1.0)
        self.buffers.remember()
        self._microbatch(loaded, torch.zeros(len(ROWS), 1, device=self._device), 0, last=False)
        self.buffers.restore()
        del ballast

    def _microbatch(self, loaded: Loaded, table: Tensor, slot: int, last: bool) -> None:
        config, microbatch = self._config, loaded.microbatch
        activity.enter("the forward pass")
        reseed(derive(config.seed, "forward", microbatch.epoch, microbatch.number), self._device)
        logged = start_logging(self._task)
        with autocast(config.train.precision, self._device):
            loss, count = _checked(self._task, self._task.loss(loaded.batch))
        # Activation checkpointing runs parts again in backward, which must not log twice.
        self._logged[slot] = (logged.copy(), count)
        if self._unchecked and len(microbatch.examples) > 1:
            self._unchecked = False
            warn_of_mean(self._task, loss, count, len(microbatch.examples))
        activity.enter("the backward pass")
        self.gradients.unfit.clear()
        if loss.requires_grad:
            self.gradients.backward(loss, send=last and config.train.overlap)
        table[LOSS, slot], table[COUNT, slot] = loss.detach(), count
        spoilt = self.buffers.collect(first=slot == 0, terms=table.shape[1])
        for row, flags in ((SPOILT_BUFFERS, spoilt), (UNFIT_GRADIENT, self.gradients.unfit)):
            if flags:
                table[row, slot] = torch.stack(flags).any()

    def _exchange(self, table: Tensor, requests: list[bool]) -> tuple[Any, ...]:
        """Finish all sums, with the step's only read from the device."""
        self.gradients.send_rest()
        used, on_gpu = self.gradients.used, self._device.type == "cuda"
        flags = torch.tensor([*used, *requests], dtype=torch.float64, pin_memory=on_gpu)
        changed = [flag[None] for flag in self.buffers.send()]
        control = torch.cat([table.view(-1), flags.to(self._device, non_blocking=True), *changed])
        handle = self._world.start_sum(control, "control")
        scale = self.gradients.receive()
        self.buffers.receive()
        self._world.wait(handle)
        *values, square = torch.cat([control, self.gradients.squared_norm()[None]]).tolist()
        lengths = [*(table.shape[1] for _ in ROWS), len(used), len(requests), len(changed)]
        edges = [0, *itertools.accumulate(lengths)]
        parts = [values[start:end] for start, end in itertools.pairwise(edges)]
        return parts[: len(ROWS)], *parts[len(ROWS) :], math.sqrt(square) / scale, scale

    def _judge(self, rows: list[list[float]], norm: float, asked: list[float]) -> Outcome:
        count = sum(rows[COUNT])
        divisor = count or math.nan
        outcome = Outcome(sum(rows[LOSS]) / divisor, count, norm / divisor, list(map(bool, asked)))
        sums = zip(rows[LOSS], rows[COUNT], strict=True)
        faults: dict[str, Any] = {
            "loss": [not math.isfinite(loss + counted) for loss, counted in sums],
            "buffers": rows[SPOILT_BUFFERS],
            "gradient": rows[UNFIT_GRADIENT],
        }
        fault = next((name for name, flags in faults.items() if any(flags)), None)
        if not count:
            outcome.skipped = "empty"
        elif fault or not math.isfinite(norm):
            outcome.skipped, outcome.grad_norm = fault or "gradient", math.nan
            outcome.culprits = [slot for slot, flag in enumerate(faults[outcome.skipped]) if flag]
            if outcome.skipped == "gradient" and self.loss_scale and self.loss_scale.absorb():
                outcome.skipped = "overflow"
        elif outcome.grad_norm > (self._config.optim.skip_norm or math.inf):
            outcome.skipped = "norm"
        elif self.loss_scale:
            self.loss_scale.after_good_step()
        return outcome

    def _normalise(self, outcome: Outcome, scale: float) -> None:
        """Turn the sums into the clipped mean gradient, in one pass."""
        optim, factor = self._config.optim, 1 / (outcome.count * scale)
        if optim.clip_norm:
            factor *= min(1.0, optim.clip_norm / (outcome.grad_norm + 1e-6))
        for bucket in self.gradients.buckets:
            bucket.flat.mul_(factor)
            if optim.clip_value:
                bucket.flat.clamp_(-optim.clip_value, optim.clip_value)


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
