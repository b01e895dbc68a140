"""`log` and `profile`: what a run writes about itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hvdtrain.config.schema.keys import Section, key


@dataclass
class LogConfig(Section):
    every_steps: int = key(10, "How often metrics are written", ge=1)
    weight_norm: bool = key(False, "Write the norm of all parameters too")
    tensorboard: bool = key(True, "Write TensorBoard events too")
    writers: dict[str, Any] = key(
        {}, "More metric writers by name, each a `_target_` and its arguments"
    )


@dataclass
class ProfileConfig(Section):
    steps: list[int] = key([], "The first and the last step to trace, as in [10,12]", ge=1)
    ranks: list[int] = key([0], "The ranks to trace", ge=0)
    timeline: bool = key(False, "Record Horovod's timeline of those steps too, which slows the job")

    def conflicts(self) -> Iterator[str]:
        if (steps := self.steps) and (len(steps) != 2 or steps[0] > steps[1]):
            yield f"profile.steps={steps} must be a first and a last step, as in [10,12]."
        if self.timeline and not steps:
            yield "profile.timeline needs the steps to record. Add 'profile.steps=[10,12]'."
