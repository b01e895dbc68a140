"""`schedule`: the learning rate's warm-up and decay."""

from collections.abc import Iterator
from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key


@dataclass
class ScheduleConfig(Section):
    shape: str = key(
        "cosine",
        "How the learning rate decays from its peak",
        choices=("constant", "cosine", "step", "exponential"),
    )
    warmup: float = key(0.1, "Share of the run spent warming up", ge=0, le=1)
    warmup_epochs: float | None = key(None, "The warm-up in epochs, in place of `warmup`", ge=0)
    warmup_steps: float | None = key(
        None, "The warm-up in steps of the reference batch, in place of `warmup`", ge=0
    )
    warmup_from: float | None = key(
        None,
        "The first learning rate, as a share of the peak. Default: the unscaled `optim.lr`",
        ge=0,
        le=1,
    )
    warmup_curve: str = key("linear", "How the warm-up rises", choices=("linear", "exponential"))
    milestones: list[float] = key(
        [0.5, 0.75], "`step`: shares of the run at which the learning rate drops", ge=0, le=1
    )
    factor: float = key(0.1, "`step`: what each drop multiplies the learning rate by", gt=0)
    final: float | None = key(
        None,
        "The last learning rate, as a share of the peak. Default: cosine 0, exponential 0.01",
        ge=0,
        le=1,
    )
    half_life_steps: float | None = key(
        None, "`exponential`: halve in this many reference steps, down to `final`", gt=0
    )
    hold_steps: float = key(0.0, "Reference steps before `half_life_steps` start", ge=0)

    def conflicts(self) -> Iterator[str]:
        if self.half_life_steps and self.shape != "exponential":
            yield "schedule.half_life_steps needs schedule.shape=exponential. Set it to null."
        if self.warmup_epochs is not None and self.warmup_steps is not None:
            yield "schedule.warmup_epochs and .warmup_steps are both set. Set one to null."
        if self.warmup_curve == "exponential" and self.warmup_from == 0:
            yield "An exponential warm-up cannot start at schedule.warmup_from=0. Try 0.01."
        if self.shape == "exponential" and self.final == 0:
            yield "An exponential schedule never reaches schedule.final=0. Try 0.01."
