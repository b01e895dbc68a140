"""`phases.NAME`: one of a step's several losses, with the parameters that it trains."""

from dataclasses import dataclass
from typing import Any

from hvdtrain.config.schema.keys import Section, key


@dataclass
class PhaseConfig(Section):
    loss: str | None = key(
        None, "The task's method that returns this phase's loss. Default: `loss`"
    )
    params: list[str] = key(
        [], "The parameters that this phase trains, by name, parent module or glob. Default: all"
    )
    optim: dict[str, Any] = key({}, "Keys that replace those of `optim` for this phase")
    schedule: dict[str, Any] = key({}, "Keys that replace those of `schedule` for this phase")
    every: int = key(1, "Run this phase only in steps whose number is a multiple of this", ge=1)
