"""`schedule`: the learning rate's warm-up and decay."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hvdtrain.config.schema.keys import Section, key

# With a `_target_`, these are the only keys that are not the scheduler's arguments.
SCHEDULER_KEYS = ("_target_", "interval")
WARMUP_KEYS = ("warmup", "warmup_epochs", "warmup_steps")
# Where a warm-up starts whose length is given, and whose start is not.
NEAR_ZERO = 0.001


@dataclass
class ScheduleConfig(Section):
    shape: str = key(
        "cosine",
        "How the learning rate decays after the warm-up; `wsd` is warm-up, stable, decay",
        choices=("constant", "cosine", "linear", "wsd", "step", "exponential", "plateau"),
    )
    warmup: float = key(
        0.1, "The length of the learning rate's warm-up, as a fraction of the run", ge=0, le=1
    )
    warmup_epochs: float | None = key(
        None, "The warm-up's length in epochs, in place of `schedule.warmup`", ge=0
    )
    warmup_steps: float | None = key(
        None,
        "The warm-up's length in steps, counted as if the global batch were "
        "`optim.reference_batch`, in place of `schedule.warmup`",
        ge=0,
    )
    warmup_from: float | None = key(
        None,
        "The learning rate at which the warm-up starts, as a fraction of the peak. Default: the "
        f"unscaled `optim.lr`, or {NEAR_ZERO} if you set a warm-up length",
        ge=0,
        le=1,
    )
    warmup_curve: str = key(
        "linear",
        "How the learning rate rises during the warm-up",
        choices=("linear", "exponential"),
    )
    milestones: list[float] = key(
        [0.5, 0.75],
        "For shape `step`: the fractions of the run at which the learning rate drops",
        ge=0,
        le=1,
    )
    factor: float = key(
        0.1, "For shapes `step` and `plateau`: what each drop multiplies the learning rate by", gt=0
    )
    patience: int = key(
        2,
        "For shape `plateau`: the learning rate drops after more than this many evaluations "
        "without a new best",
        ge=0,
    )
    decay: float = key(
        0.2,
        "For shape `wsd`: the last fraction of the run, in which the learning rate decays",
        gt=0,
        le=1,
    )
    final: float | None = key(
        None,
        "The last learning rate, as a fraction of the peak. Default: 0, or 0.01 for shape "
        "`exponential`",
        ge=0,
        le=1,
    )
    half_life_steps: float | None = key(
        None,
        "For shape `exponential`: halve the learning rate every this many steps (counted like "
        "`schedule.warmup_steps`), down to `schedule.final`",
        gt=0,
    )
    hold_steps: float = key(
        0.0,
        "With `schedule.half_life_steps`: the step at which the decay starts, counted like "
        "`schedule.warmup_steps`",
        ge=0,
    )
    _target_: str | None = key(
        None,
        "A torch learning-rate scheduler's class, in place of the `schedule` keys above. Other "
        "keys under `schedule` are then its arguments",
    )
    interval: str = key(
        "step",
        "Whether the scheduler of `schedule._target_` advances after each step or each epoch",
        choices=("step", "epoch"),
    )

    def __post_init__(self) -> None:
        self.arguments: dict[str, Any] = {}

    def conflicts(self) -> Iterator[str]:
        if self.interval != "step" and not self._target_:
            yield (
                f"schedule.interval={self.interval} is for a torch scheduler. Name one in "
                "schedule._target_, or set schedule.interval=step."
            )
        if self.shape == "plateau" and self.factor >= 1:
            yield f"schedule.factor={self.factor:g} would not lower the learning rate. Try 0.1."
        if self.half_life_steps and self.shape != "exponential":
            yield (
                f"schedule.half_life_steps needs schedule.shape=exponential, not {self.shape}. Set "
                "that, or schedule.half_life_steps=null."
            )
        if self.warmup_epochs is not None and self.warmup_steps is not None:
            yield "schedule.warmup_epochs and schedule.warmup_steps are both set. Set one to null."
        if self.warmup_curve == "exponential" and self.warmup_from == 0:
            yield "An exponential warm-up cannot start at schedule.warmup_from=0. Try 0.01."
        if self.shape == "exponential" and self.final == 0:
            yield "An exponential schedule never reaches schedule.final=0. Try 0.01."
