"""`phases.NAME`: one of a step's several losses, with the parameters that it trains."""

from dataclasses import dataclass
from typing import Any

from hvdtrain.config.schema.keys import Section, key


@dataclass
class PhaseConfig(Section):
    loss: str | None = key(None, "The task's method that gives the loss. Default: `loss`")
    params: list[str] = key([], "Parameters, by name, the start of one, or a glob. Default: all")
    optim: dict[str, Any] = key({}, "Keys that replace those of `optim`")
    schedule: dict[str, Any] = key({}, "Keys that replace those of `schedule`")
    every: int = key(1, "Run in the steps whose number is a multiple of this", ge=1)
