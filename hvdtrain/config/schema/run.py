"""`run` and `checkpoint`: where a run is kept, and when it is saved."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from hvdtrain.config.schema.keys import Section, key
from hvdtrain.config.urls import is_url, url_problem


@dataclass
class RunConfig(Section):
    dir: str | None = key(
        None,
        "The run folder, for checkpoints and logs. If it holds a run, that run resumes. Default: a "
        "new folder",
    )
    allow_changes: list[str] = key(
        [], "Keys that a resume may change although they alter the result, as in [optim.lr]"
    )
    resume_from: int | None = key(
        None,
        "Resume from this step's checkpoint, not the newest, and set later ones aside; 0 starts "
        "again",
        ge=0,
    )

    def conflicts(self) -> Iterator[str]:
        if self.dir and is_url(self.dir):
            yield "run.dir is a URL. Give it a folder, and give the URL to checkpoint.mirror."


@dataclass
class CheckpointConfig(Section):
    every_steps: int | None = key(
        None,
        "Save a checkpoint every this many steps. Default: after each epoch and evaluation",
        ge=1,
    )
    every_minutes: float | None = key(
        15.0, "Also save when this many minutes have passed since the last checkpoint", gt=0
    )
    keep_last: int = key(3, "How many of the newest checkpoints to keep", ge=1)
    keep_best: int = key(1, "How many of the best checkpoints, by `eval.metric`, to keep", ge=0)
    keep_every: int | None = key(
        None, "Also save a checkpoint every this many steps, and never delete those", ge=1
    )
    copies: int = key(
        1, "How many of the job's hosts keep a copy of the run, each on its own disk", ge=1
    )
    mirror: str | None = key(
        None, "Also keep a copy of the run at this path or URL, such as s3://BUCKET/RUN"
    )

    def conflicts(self) -> Iterator[str]:
        if problem := url_problem("checkpoint.mirror", self.mirror):
            yield problem
        elif self.mirror and not is_url(self.mirror) and re.match(r"[\w.@-]+:", self.mirror):
            yield (
                f"checkpoint.mirror={self.mirror} is not a URL, so it would be a folder on this "
                "host. Write it as s3://BUCKET/RUN or as the path of a mounted disk; for another "
                "host of the job, use checkpoint.copies=2."
            )
        if self.mirror and self.mirror.startswith("memory:"):
            yield "checkpoint.mirror is in memory, and would end with the job. Name a disk or URL."
