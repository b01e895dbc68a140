"""The learning rate that follows from the step's size and the run's progress."""

import math
from dataclasses import dataclass
from functools import cached_property

from hvdtrain.config.schema import Config
from hvdtrain.text import plural


@dataclass(frozen=True)
class LrSchedule:
    """The learning rate as a multiple of `optim.lr`, for one step size."""

    config: Config
    per_step: int
    rule: str
    examples_per_epoch: int
    microbatches_per_epoch: int

    @cached_property
    def unit(self) -> str:
        return self.config.optim.reference_unit or self.config.batch.unit

    @cached_property
    def microbatch(self) -> float:
        """A microbatch's size in `unit`: its limit, or the mean where that has another unit."""
        if self.unit == self.config.batch.unit:
            return self.config.batch.limit
        return round(self.examples_per_epoch / self.microbatches_per_epoch, 1)

    @cached_property
    def global_batch(self) -> float:
        return self.per_step * self.microbatch

    @cached_property
    def reference_batch(self) -> float:
        return self.config.optim.reference_batch or self.microbatch

    @cached_property
    def peak(self) -> float:
        power = {"linear": 1, "sqrt": 0.5, "none": 0}[self.rule]
        return (self.global_batch / self.reference_batch) ** power

    def describe(self) -> str:
        optim = self.config.optim
        scaled = (
            f"{self.rule} scaling from a reference batch of {self.reference_batch:,.10g}"
            if self.rule != "none"
            else "not scaled"
        )
        warmup = min(1, self._warmup_share())
        ramp = f"warm-up over {warmup:.1%} of the run, then " if warmup and self._start < 1 else ""
        return (
            f"Global batch: {self.global_batch:,.10g} {self.unit} "
            f"({plural(self.per_step, 'microbatch')} of {self.microbatch:,.10g} a step)\n"
            f"Learning rate: {optim.lr:g} x {self.peak:.4g} = {optim.lr * self.peak:.4g} "
            f"({scaled}); {ramp}{self.config.schedule.shape}"
        )

    @cached_property
    def _start(self) -> float:
        """The first rate, as a share of the peak."""
        given = self.config.schedule.warmup_from
        return min(1, 1 / self.peak) if given is None else given

    def progress(self, steps: int, examples: int) -> float:
        """Return the share of the run that is done."""
        train = self.config.train
        if train.max_steps:
            return steps / train.max_steps
        return examples / (train.epochs * self.examples_per_epoch)

    def reference_steps(self, microbatches: int) -> float:
        return microbatches * self.microbatch / self.reference_batch

    def factor(self, steps: int, examples: int, microbatches: int) -> float:
        """Return the multiple for the next step, given what has been done."""
        schedule, progress = self.config.schedule, self.progress(steps, examples)
        if schedule.warmup_steps is not None:
            done, length = self.reference_steps(microbatches), schedule.warmup_steps
        elif schedule.warmup_epochs is not None:
            done, length = examples / self.examples_per_epoch, schedule.warmup_epochs
        else:
            done, length = progress, schedule.warmup
        if done < length and schedule.warmup_curve == "exponential":
            return self.peak * self._start ** (1 - done / length)
        if done < length:
            return self.peak * (self._start + (1 - self._start) * done / length)
        if schedule.half_life_steps:
            falling = max(0, self.reference_steps(microbatches) - schedule.hold_steps)
            halved = 0.5 ** (falling / schedule.half_life_steps)
            return self.peak * max(schedule.final or 0.01, halved)
        return self.peak * self._decay(progress, self._warmup_share())

    def _warmup_share(self) -> float:
        schedule, train = self.config.schedule, self.config.train
        if schedule.warmup_steps is not None:
            microbatches = schedule.warmup_steps * self.reference_batch / self.microbatch
        elif schedule.warmup_epochs is not None:
            microbatches = schedule.warmup_epochs * self.microbatches_per_epoch
        else:
            return schedule.warmup
        if train.max_steps:
            return microbatches / (train.max_steps * self.per_step)
        return microbatches / (train.epochs * self.microbatches_per_epoch)

    def _decay(self, progress: float, warmup: float) -> float:
        schedule = self.config.schedule
        if schedule.shape == "step":
            return schedule.factor ** sum(progress >= share - 1e-9 for share in schedule.milestones)
        way = min(1.0, max(0.0, progress - warmup) / max(1 - warmup, 1e-9))
        if schedule.shape == "cosine":
            final = schedule.final or 0
            return final + (1 - final) * (1 + math.cos(math.pi * way)) / 2
        return (schedule.final or 0.01) ** way if schedule.shape == "exponential" else 1.0
