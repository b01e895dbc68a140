"""The whole config."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from hvdtrain.config.schema.batch import BatchConfig
from hvdtrain.config.schema.cluster import ClusterConfig, LaunchConfig
from hvdtrain.config.schema.eval import EvalConfig
from hvdtrain.config.schema.keys import Section, key
from hvdtrain.config.schema.loader import LoaderConfig
from hvdtrain.config.schema.log import LogConfig, ProfileConfig
from hvdtrain.config.schema.optim import OptimConfig
from hvdtrain.config.schema.run import CheckpointConfig, RunConfig
from hvdtrain.config.schema.schedule import SCHEDULER_KEYS, ScheduleConfig
from hvdtrain.config.schema.sync import SyncConfig
from hvdtrain.config.schema.train import TrainConfig
from hvdtrain.config.urls import USUAL_PLACES, is_url, secret_names, url_problem


@dataclass
class Config(Section):
    seed: int = key(0, "Seeds the initial weights, the order of examples and all other randomness")
    model: dict[str, Any] = key(
        {},
        "The model: `_target_`, the dotted name of a `Task` class, and its constructor's arguments",
    )
    data: dict[str, Any] = key(
        {},
        "The datasets `train` and `val`, each a `_target_` (a dotted class name) and its arguments",
    )
    hooks: dict[str, Any] = key(
        {}, "Callbacks by name, each a `_target_` (a `Hook` class) and its arguments"
    )
    phases: dict[str, Any] = key(
        {},
        "Several losses in each step, by name, each with its own parameters and optimizer, as in a "
        "GAN",
    )
    run: RunConfig = field(default_factory=RunConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    sync: SyncConfig = field(default_factory=SyncConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    loader: LoaderConfig = field(default_factory=LoaderConfig)
    log: LogConfig = field(default_factory=LogConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)

    def to_dict(self) -> dict[str, Any]:
        tree = asdict(self)
        tree["optim"].update(copy.deepcopy(self.optim.arguments))
        if self.schedule._target_:
            own = {name: tree["schedule"][name] for name in SCHEDULER_KEYS}
            tree["schedule"] = own | copy.deepcopy(self.schedule.arguments)
        return tree

    def val_nodes(self) -> dict[str, dict[str, Any]]:
        """Return the evaluation sets by name. A single, unnamed one has the name ''."""
        val = self.data.get("val") or {}
        if "_target_" in val:
            return {"": val}
        return {name: node for name, node in val.items() if node is not None}

    def phase_nodes(self) -> dict[str, Any]:
        return {name: node for name, node in self.phases.items() if node is not None}

    def conflicts(self) -> Iterator[str]:
        """Yield the conflicts between sections; each section finds those within it."""
        if (unit := self.optim.reference_unit) not in (None, "examples", self.batch.unit):
            yield (
                f"optim.reference_unit={unit} needs microbatches that are limited in {unit}. Set "
                f"batch.max_{unit}."
            )
        yield from self._credentials()
        for what, remedy in self.against_sharding(self.train.shard):
            yield f"train.shard={self.train.shard} does not work with {what}. {remedy}."
        if self.train.exact and self.sync.method != "ring":
            yield (
                f"train.exact needs sync=ring, not {self.sync.method}. Set sync=ring or "
                "train.exact=false."
            )
        if self.phase_nodes() and self.sync.method == "local":
            yield (
                "phases do not work with sync=local, where each rank has weights of its own. Set "
                "sync=ring."
            )
        if self.phase_nodes() and self.train.shard == "weights":
            yield "train.shard=weights does not work with phases. Set train.shard=optimizer."
        if self.train.ema_decay and self.sync.method == "local":
            yield (
                "train.ema_decay does not work with sync=local, where each rank has weights of its "
                "own. Set sync=ring or train.ema_decay=null."
            )
        if self.schedule.shape == "plateau" and not self.data.get("val"):
            yield "schedule.shape=plateau needs evaluations, but there is no data.val. Add one."
        for name in () if self.data.get("val") else ("patience", "target"):
            if getattr(self.eval, name) is not None:
                yield (
                    f"eval.{name} is set, but there is no data.val to evaluate. "
                    f"Add one, or set eval.{name}=null."
                )

    def against_sharding(self, level: str) -> Iterator[tuple[str, str]]:
        """Yield each setting that a level of `train.shard` cannot work with, and the remedy."""
        train, batch = self.train, self.batch
        if level != "none" and self.sync.method != "ring":
            yield f"sync={self.sync.method}", "Set sync=ring"
        if level != "none" and train.exact and self.optim.arguments.get("fused"):
            yield "train.exact and optim.fused=true", "Set optim.fused=false"
        if level != "weights":
            return
        if train.compile:
            yield "train.compile", "Set train.compile=false"
        if batch.deal == "speed":
            yield (
                ("batch.deal=speed, since all ranks must run each forward pass together"),
                "Set batch.deal=even",
            )
        if train.exact and batch.split != 1:
            yield f"train.exact and batch.split={batch.split}", "Set batch.split=1"

    def _credentials(self) -> Iterator[str]:
        if problem := url_problem("train.init_from", self.train.init_from):
            yield problem
        uses_storage = self.checkpoint.mirror or is_url(self.train.init_from or "")
        if uses_storage and (names := secret_names(map(str, self.cluster.env))):
            yield (
                f"cluster.env has credentials ({', '.join(names)}), which would be saved with the "
                f"config. {USUAL_PLACES}"
            )
