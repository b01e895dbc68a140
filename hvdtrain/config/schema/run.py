"""`run` and `checkpoint`: where a run is kept, and when it is saved."""

from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key


@dataclass
class RunConfig(Section):
    dir: str | None = key(None, "The run folder; one that holds a run resumes it. Default: new")
    allow_changes: list[str] = key([], "Keys that may differ from the checkpoint's on a resume")


@dataclass
class CheckpointConfig(Section):
    every_steps: int | None = key(
        None, "When to save. Default: after each epoch and evaluation", ge=1
    )
    every_minutes: float | None = key(15.0, "Also save when this long has passed", gt=0)
    keep_last: int = key(3, "Keep this many of the newest", ge=1)
    keep_best: int = key(1, "Keep this many of the best", ge=0)
    keep_every: int | None = key(None, "Save and keep every step that this divides", ge=1)
