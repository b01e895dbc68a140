"""The learning rate: optim.lr * (global batch / reference batch)^power * warm-up or decay."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch.optim import SGD

from hvdtrain.config.schema import BatchConfig, Config, OptimConfig, ScheduleConfig, TrainConfig
from hvdtrain.config.targets import locate
from hvdtrain.text import plural

# The power of the batch ratio, for each optim.scaling.
_POWERS = {"linear": 1, "sqrt": 0.5, "none": 0}


def _constant(schedule: ScheduleConfig, run_fraction: float, decay_fraction: float) -> float:
    return 1.0


def _cosine(schedule: ScheduleConfig, run_fraction: float, decay_fraction: float) -> float:
    final = schedule.final or 0
    return final + (1 - final) * (1 + math.cos(math.pi * decay_fraction)) / 2


def _linear(schedule: ScheduleConfig, run_fraction: float, decay_fraction: float) -> float:
    return 1 - (1 - (schedule.final or 0)) * decay_fraction


def _wsd(schedule: ScheduleConfig, run_fraction: float, decay_fraction: float) -> float:
    """Warm-up, stable, decay: constant, and then linear over the run's last part."""
    left = min(1.0, max(0.0, 1 - run_fraction) / schedule.decay)
    return _linear(schedule, run_fraction, min(1 - left, decay_fraction))


def _step(schedule: ScheduleConfig, run_fraction: float, decay_fraction: float) -> float:
    return schedule.factor ** sum(run_fraction >= share - 1e-9 for share in schedule.milestones)


def _exponential(schedule: ScheduleConfig, run_fraction: float, decay_fraction: float) -> float:
    return (schedule.final or 0.01) ** decay_fraction


# Each schedule.shape gives the learning rate as a share of its peak, from how much is done (0 to 1)
# of the whole run, and of the part after the warm-up.
SHAPES: dict[str, Callable[[ScheduleConfig, float, float], float]] = {
    "constant": _constant,
    "cosine": _cosine,
    "linear": _linear,
    "wsd": _wsd,
    "step": _step,
    "exponential": _exponential,
    "plateau": _constant,  # its drops come from a torch scheduler
}


@dataclass(frozen=True)
class LrSchedule:
    """The learning rate as a multiple of `optim.lr`, for steps of `per_step` microbatches."""

    schedule: ScheduleConfig
    optim: OptimConfig
    batch: BatchConfig
    train: TrainConfig
    per_step: int
    examples_per_epoch: int
    microbatches_per_epoch: int

    @classmethod
    def of(cls, config: Config, per_step: int, examples: int, microbatches: int) -> "LrSchedule":
        sections = config.schedule, config.optim, config.batch, config.train
        return cls(*sections, per_step, examples, microbatches)

    @cached_property
    def scaling(self) -> str:
        target = locate(self.optim._target_, "optim")
        is_sgd = isinstance(target, type) and issubclass(target, SGD)
        return self.optim.scaling or ("linear" if is_sgd else "sqrt")

    @cached_property
    def unit(self) -> str:
        return self.optim.reference_unit or self.batch.unit

    @cached_property
    def microbatch_size(self) -> float:
        """A microbatch's size in `unit`: its limit, or the mean where that has another unit."""
        if self.unit == self.batch.unit:
            return self.batch.limit
        return round(self.examples_per_epoch / self.microbatches_per_epoch, 1)

    @cached_property
    def global_batch(self) -> float:
        return self.per_step * self.microbatch_size

    @cached_property
    def reference_batch(self) -> float:
        return self.optim.reference_batch or self.microbatch_size

    @cached_property
    def peak_factor(self) -> float:
        return (self.global_batch / self.reference_batch) ** _POWERS[self.scaling]

    def describe_batch(self) -> str:
        return (
            f"Global batch: {self.global_batch:,.10g} {self.unit} "
            f"({plural(self.per_step, 'microbatch')} of {self.microbatch_size:,.10g} a step)"
        )

    def describe_rate(self) -> str:
        optim, factor = self.optim, self.peak_factor
        scaled = (
            f"{self.scaling} scaling from a reference batch of {self.reference_batch:,.10g}"
            if self.scaling != "none"
            else "not scaled"
        )
        warmup = min(1, self._warmup_share())
        ramp = f"warm-up over {warmup:.1%} of the run, then " if warmup and self._start < 1 else ""
        decay = f"{ramp}{self.schedule.shape}"
        if name := self.schedule._target_:
            decay = name.rpartition(".")[2] + ", whose learning rates are scaled alike" * (
                factor != 1
            )
        return f"{optim.lr:g} x {factor:.4g} = {optim.lr * factor:.4g} ({scaled}); {decay}"

    def accumulation_warning(self, ranks: int) -> str | None:
        """A smaller microbatch at the same global batch would change a rate that seems fixed."""
        if self.per_step <= ranks or self.optim.reference_batch or self.scaling == "none":
            return None
        return (
            f"The learning rate is {self.peak_factor:.4g} times optim.lr, because the global batch "
            f"has {self.per_step} microbatches and optim.lr is taken to suit one. So it changes "
            "with the microbatch's size, even at the same global batch. To prevent that, set "
            "optim.reference_batch to the global batch at which optim.lr was tuned. To save "
            "memory, use batch.split."
        )

    @cached_property
    def _start(self) -> float:
        """The first learning rate, as a share of the peak."""
        given = self.schedule.warmup_from
        return min(1, 1 / self.peak_factor) if given is None else given

    def progress(self, steps: int, examples: int) -> float:
        """Return the share of the run that is done."""
        train = self.train
        if train.max_steps:
            return steps / train.max_steps
        return examples / (train.epochs * self.examples_per_epoch)

    def reference_steps(self, microbatches: int) -> float:
        """Return the steps that these would be at the reference batch."""
        return microbatches * self.microbatch_size / self.reference_batch

    def factor(self, steps: int, examples: int, microbatches: int) -> float:
        """Return the multiple for the next step, given what has been done."""
        schedule, progress = self.schedule, self.progress(steps, examples)
        if schedule._target_:
            return self.peak_factor
        if schedule.warmup_steps is not None:
            done, length = self.reference_steps(microbatches), schedule.warmup_steps
        elif schedule.warmup_epochs is not None:
            done, length = examples / self.examples_per_epoch, schedule.warmup_epochs
        else:
            done, length = progress, schedule.warmup
        if done < length and schedule.warmup_curve == "exponential":
            return self.peak_factor * self._start ** (1 - done / length)
        if done < length:
            return self.peak_factor * (self._start + (1 - self._start) * done / length)
        if schedule.half_life_steps:
            falling = max(0, self.reference_steps(microbatches) - schedule.hold_steps)
            halved = 0.5 ** (falling / schedule.half_life_steps)
            return self.peak_factor * max(schedule.final or 0.01, halved)
        warmup = self._warmup_share()
        decay_fraction = min(1.0, max(0.0, progress - warmup) / max(1 - warmup, 1e-9))
        return self.peak_factor * SHAPES[schedule.shape](schedule, progress, decay_fraction)

    def _warmup_share(self) -> float:
        schedule, train = self.schedule, self.train
        if schedule.warmup_steps is not None:
            microbatches = schedule.warmup_steps * self.reference_batch / self.microbatch_size
        elif schedule.warmup_epochs is not None:
            microbatches = schedule.warmup_epochs * self.microbatches_per_epoch
        else:
            return schedule.warmup
        if train.max_steps:
            return microbatches / (train.max_steps * self.per_step)
        return microbatches / (train.epochs * self.microbatches_per_epoch)
