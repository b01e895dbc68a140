"""`log` and `profile`: what a run writes about itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hvdtrain.config.schema.keys import Section, key

_SHIPPED = {"wandb": "hvdtrain.recipes.wandb.WandB", "mlflow": "hvdtrain.recipes.mlflow.MLflow"}


@dataclass
class LogConfig(Section):
    every_steps: int = key(10, "Write the metrics once in this many steps", ge=1)
    weight_norm: bool = key(False, "Write the norm of all parameters too")
    tensorboard: bool = key(True, "Write TensorBoard events too")
    wandb: str | None = key(None, "Log to this Weights & Biases project too")
    mlflow: str | None = key(None, "Log to the MLflow server at this URI too")
    writers: dict[str, Any] = key(
        {}, "More metric writers by name, each a `_target_` and its arguments"
    )
    media_every_steps: int = key(
        500, "Keep each text or image that the loss logs once in this many steps", ge=1
    )
    media_megabytes: float = key(250.0, "Stop keeping text and images at this total size", ge=0)
    diff: bool = key(True, "Save the uncommitted changes to your code with each job's record")

    def writer_nodes(self) -> dict[str, dict[str, Any]]:
        """Return every writer's config, by the key that asks for it."""
        nodes = {f"log.writers.{name}": n for name, n in self.writers.items() if n is not None}
        if self.wandb:
            nodes["log.wandb"] = {"_target_": _SHIPPED["wandb"], "project": self.wandb}
        if self.mlflow:
            nodes["log.mlflow"] = {"_target_": _SHIPPED["mlflow"], "uri": self.mlflow}
        return nodes

    def conflicts(self) -> Iterator[str]:
        for name, target in _SHIPPED.items():
            if getattr(self, name) and self.writers.get(name) is not None:
                yield (
                    f"log.{name} and log.writers.{name} are both set. For more arguments than "
                    f"log.{name} takes, use only the second: log.writers.{name}._target_={target}"
                )


@dataclass
class ProfileConfig(Section):
    steps: list[int] = key(
        [], "The first and the last step for torch.profiler to trace, as in [10,12]", ge=1
    )
    ranks: list[int] = key([0], "The ranks to trace", ge=0)
    timeline: bool = key(False, "Record Horovod's timeline of those steps too, which slows the job")

    def conflicts(self) -> Iterator[str]:
        if (steps := self.steps) and (len(steps) != 2 or steps[0] > steps[1]):
            yield f"profile.steps={steps} must be a first and a last step, as in [10,12]."
        if self.timeline and not steps:
            yield "profile.timeline needs the steps to record. Add 'profile.steps=[10,12]'."
