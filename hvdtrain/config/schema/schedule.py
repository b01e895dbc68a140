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
        "How the learning rate decays from its peak",
        choices=("constant", "cosine", "linear", "wsd", "step", "exponential", "plateau"),
    )
    warmup: float = key(0.1, "Share of the run spent warming up", ge=0, le=1)
    warmup_epochs: float | None = key(None, "The warm-up in epochs, in place of `warmup`", ge=0)
    warmup_steps: float | None = key(
        None, "The warm-up in steps of the reference batch, in place of `warmup`", ge=0
    )
    warmup_from: float | None = key(
        None,
        f"The first learning rate, as a share of the peak; null is the unscaled `optim.lr`. "
        f"Giving a warm-up's length makes it {NEAR_ZERO}",
        ge=0,
        le=1,
    )
    warmup_curve: str = key("linear", "How the warm-up rises", choices=("linear", "exponential"))
    milestones: list[float] = key(
        [0.5, 0.75], "`step`: shares of the run at which the learning rate drops", ge=0, le=1
    )
    factor: float = key(0.1, "`step`, `plateau`: what a drop multiplies the learning rate by", gt=0)
    patience: int = key(2, "`plateau`: evaluations without a new best that cause no drop", ge=0)
    decay: float = key(0.2, "`wsd`: share of the run, at its end, spent decaying", gt=0, le=1)
    final: float | None = key(
        None,
        "The last learning rate, as a share of the peak. Default: 0, or 0.01 for `exponential`",
        ge=0,
        le=1,
    )
    half_life_steps: float | None = key(
        None, "`exponential`: halve in this many reference steps, down to `final`", gt=0
    )
    hold_steps: float = key(0.0, "Reference steps before `half_life_steps` start", ge=0)
    _target_: str | None = key(None, "A torch scheduler, in place of all the keys above")
    interval: str = key("step", "After what that scheduler steps", choices=("step", "epoch"))

    def __post_init__(self) -> None:
        self.arguments: dict[str, Any] = {}

    def conflicts(self) -> Iterator[str]:
        if self.interval != "step" and not self._target_:
            yield "schedule.interval is for a torch scheduler. Name one in schedule._target_."
        if self.shape == "plateau" and self.factor >= 1:
            yield f"schedule.factor={self.factor:g} would not lower the learning rate. Try 0.1."
        if self.half_life_steps and self.shape != "exponential":
            yield "schedule.half_life_steps needs schedule.shape=exponential. Set it to null."
        if self.warmup_epochs is not None and self.warmup_steps is not None:
            yield "schedule.warmup_epochs and .warmup_steps are both set. Set one to null."
        if self.warmup_curve == "exponential" and self.warmup_from == 0:
            yield "An exponential warm-up cannot start at schedule.warmup_from=0. Try 0.01."
        if self.shape == "exponential" and self.final == 0:
            yield "An exponential schedule never reaches schedule.final=0. Try 0.01."
