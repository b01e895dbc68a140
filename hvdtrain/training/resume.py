"""Decide whether a checkpoint may go on under today's config, and from where."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.config.checks import to_config
from hvdtrain.config.paths import is_path
from hvdtrain.config.schema import (
    GLOBAL_BATCH_KEYS,
    NEAR_ZERO,
    Config,
    TrainConfig,
    flatten,
    within,
)
from hvdtrain.data.plan import EpochPlan, Position
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.files import short_hash
from hvdtrain.seeding import resplit_warning
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.layer_flags import LayerFlags
from hvdtrain.training.optim.optimizer import may_fuse
from hvdtrain.training.progress import Progress
from hvdtrain.training.rehearsal.examples import UNSTABLE_NUMBERS, Sample
from hvdtrain.training.state import TrainingState

log = logging.getLogger(__name__)

# Keys that change the result. The global batch and the run's length may grow.
_PLAN_KEYS = (
    *("seed", "data.train", "batch.size", "batch.max_tokens", "batch.max_seconds"),
    *("batch.bucket_bounds", "batch.bucket_sizes", "batch.shard_window", "batch.shuffle"),
    *("batch.weighted", "batch.by_length", "train.max_examples"),
)
_RESULT_KEYS = (
    *_PLAN_KEYS,
    *("model", "data", "optim", "schedule", "eval.metric", "eval.mode", "hooks", "train.exact"),
    *("phases", "eval.joint_examples", "eval.max_examples"),
    *("train.precision", "train.ema_decay", "train.weight_noise", "train.weight_noise_from"),
)


@dataclass
class ResumeInfo:
    """What a checkpoint tells of its run, which is needed before a model can be built."""

    config: Config
    metadata: dict[str, Any]
    fingerprints: dict[str, str]
    progress: Progress
    # What format 1 may lack: the microbatches' pieces, and digests of code, examples and the plan.
    split: int
    sources: dict[str, str]
    labels: dict[int, str]
    plan: str | None
    # The rest of the checkpoint.
    saved: SharedSnapshot

    @classmethod
    def read(cls, saved: SharedSnapshot, world: World) -> "ResumeInfo":
        tree, metadata, fingerprints = map(saved.take, ("config", "metadata", "fingerprints"))
        (progress := Progress(Position(0))).load_state_dict(saved.take("progress"))
        split, plan = saved.take("split") or 1, saved.take("plan")
        sources, labels = saved.take("sources") or {}, saved.take("labels") or {}
        with world.fail_together():
            config = to_config(tree)
        return cls(config, metadata, fingerprints, progress, split, sources, labels, plan, saved)


@dataclass
class RunLength:
    """Epochs may differ in their steps. A resume keeps the estimate, since schedulers use it."""

    basis: list[int]
    steps: int

    @classmethod
    def of(
        cls, epochs: int, plan: EpochPlan, progress: Progress, resumed: ResumeInfo | None
    ) -> "RunLength":
        basis = [epochs, progress.position.per_step, len(plan.epoch(0))]
        if resumed and (saved := resumed.saved.take("length")) and saved["basis"] == basis:
            return cls(**saved)
        return cls(basis, progress.step + plan.steps_until(progress.position, epochs))


@dataclass
class PlanDigest:
    """In mid-epoch, a position means the same examples only under the same plan."""

    plan: EpochPlan
    progress: Progress

    def state_dict(self) -> str | None:
        position = self.progress.position
        return self.plan.digest(position) if position.step or position.earlier else None

    def load_state_dict(self, state: str) -> None:
        """`resumed_progress` has compared it."""


def start_or_restore(
    state: TrainingState, hooks: Hooks, resumed: ResumeInfo | None, config: Config
) -> None:
    """Call `on_start`, and around it load what a checkpoint holds beyond the weights."""
    if resumed:
        state.load(resumed.saved, ["hooks"])
    hooks.call("on_start")
    flags = {name: part for name, part in state.parts.items() if isinstance(part, LayerFlags)}
    state.constants["flags_at_start"] = now = {
        name: each.state_dict() for name, each in flags.items()
    }
    if not resumed:
        return
    before, at_start = resumed.config, resumed.saved.take("flags_at_start")
    if not at_start and not any(before.hooks.values()):
        resumed.saved.discard(*flags)  # an older checkpoint, in whose run nothing changed them
    elif (before.model, before.hooks) != (config.model, config.hooks):
        for name, part in flags.items():
            if (saved := resumed.saved.take(name)) is not None:
                part.carry_over(saved, (at_start or now)[name])
    # Not the progress: `ResumeInfo.read` has taken that, and it has been fitted to today's config.
    state.load(resumed.saved)


def resumed_progress(
    resumed: ResumeInfo, config: Config, fingerprints: dict[str, str], plan: EpochPlan, ranks: int
) -> Progress:
    """Return the saved progress, fitted to `config`, or refuse with the keys that differ."""
    before, progress = resumed.config, resumed.progress
    _keep_warmup(before, config)
    changes = _changed_keys(before, config)
    if config.train.exact and config.batch.split not in ("auto", resumed.split):
        changes["batch.split"] = (resumed.split, config.batch.split)
    for where, fingerprint in resumed.fingerprints.items():
        if fingerprints.get(where, fingerprint) != fingerprint:
            changes[where] = (fingerprint, fingerprints[where])
    new_plan = any(key in _PLAN_KEYS for key in changes)

    old = progress.position
    if reordered := not new_plan and resumed.plan and resumed.plan != plan.digest(old):
        log.warning(
            f"This version of hvdtrain or numpy ({np.__version__}) orders the examples differently "
            "from the one that wrote the checkpoint. To resume in mid-epoch, install the version "
            "that wrote it."
        )
    asked, asked_before = (
        [getattr(side.batch, name) for name in GLOBAL_BATCH_KEYS] for side in (config, before)
    )
    resized = any(asked) and (asked != asked_before or (new_plan and config.batch.total))
    per_step = config.batch.microbatches_per_step(ranks) if resized else old.per_step
    if per_step < old.per_step:
        changes["batch.per_step"] = (old.per_step, per_step)
    position = Position(per_step, old.epoch) if new_plan or reordered else old.resized(per_step)
    progress = replace(progress, position=position)
    if _length(config.train, progress, plan) < _length(before.train, progress, plan):
        name = "max_steps" if config.train.max_steps or before.train.max_steps else "epochs"
        changes[f"train.{name}"] = (getattr(before.train, name), getattr(config.train, name))

    _refuse_unless_allowed(changes, config)
    if "seed" in changes and config.val_nodes():
        log.warning(resplit_warning(before.seed, config.seed))
    if config.sync != before.sync:
        was, now = vars(before.sync), vars(config.sync)
        listed = (f"sync.{key}: {was[key]} -> {now[key]}" for key in now if was[key] != now[key])
        log.info(f"sync changes from the checkpoint's settings ({', '.join(listed)}).")
    if before.sync.method == "powersgd" != config.sync.method:
        log.info(
            "The error feedback of sync=powersgd (the part of the gradients not yet sent) is "
            "dropped."
        )
    if config.train.shard != before.train.shard:
        _note_sharding(before, config)
    if per_step != old.per_step:
        log.info(f"The global batch goes from {old.per_step} to {per_step} microbatches.")
    if new_plan or reordered:
        log.warning(
            f"The examples or their order have changed, so epoch {old.epoch + 1} starts again."
        )
        progress.examples = old.epoch * plan.length
    if any(key.startswith(("eval.", "data.val")) for key in changes):
        if progress.scores:
            log.warning(
                "Earlier scores cannot be compared with those to come, so the best is found anew, "
                "and the best checkpoint so far will be pruned like any other."
            )
        progress.scores, progress.val = {}, {}
    new_subset = new_plan and (before.train.max_examples or config.train.max_examples)
    if new_subset or any(k.startswith(("model", "data.train", "hooks", "phases")) for k in changes):
        progress.first_loss, progress.sample = None, []  # the loss may have another scale now
    if any(key.startswith("hooks") for key in changes):
        progress.stopped_by = None
    return progress


def settings_digest(config: Config) -> str:
    """Return a name for the settings that change the result."""
    settings = _settings(config).items()
    return short_hash(sorted((k, repr(v)) for k, v in settings if within(k, _RESULT_KEYS)))


def check_labels(resumed: ResumeInfo, sample: Sample, config: Config) -> None:
    """A fingerprint cannot see inside a user's dataset, but a few of its examples can."""
    allowed = config.run.allow_changes
    if any(within(key, ("seed", "data")) for key in allowed):
        return
    if (index := sample.differs_from(resumed.labels)) is not None:
        raise UsageError(
            f"Example {index} of data.train has different labels or tokens than when the run in "
            f"{config.run.dir} was saved. {UNSTABLE_NUMBERS} If the change is meant, add "
            f"'run.allow_changes=[{','.join([*allowed, 'data.train'])}]'."
        )


def _note_sharding(before: Config, config: Config) -> None:
    change = f"train.shard goes from {before.train.shard} to {config.train.shard}"
    is_same = before.optim._target_ == config.optim._target_
    if not (is_same and (may_fuse(before) or may_fuse(config))):
        return log.info(f"{change}.")
    log.warning(
        f"{change}, which changes the last bits of a fused optimizer's results from here on. A run "
        "that starts with train.exact=true and optim.fused=false gives the same bits with any "
        "train.shard."
    )


def _keep_warmup(before: Config, config: Config) -> None:
    """A run that began its warm-up at the unscaled rate, for want of another start, keeps that."""
    is_implied = (before.schedule.warmup_from, config.schedule.warmup_from) == (None, NEAR_ZERO)
    if is_implied and not within("schedule.warmup_from", config.run.allow_changes):
        config.schedule.warmup_from = None
        log.info("The run keeps its warm-up, which starts at optim.lr (schedule.warmup_from=null).")


def _length(train: TrainConfig, progress: Progress, plan: EpochPlan) -> int:
    return train.max_steps or progress.step + plan.steps_until(progress.position, train.epochs)


def _changed_keys(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    old, new = (_settings(side) for side in (before, after))
    tree = after.to_dict()
    result_keys = (*_RESULT_KEYS, "cluster.threads") if after.train.exact else _RESULT_KEYS
    return {
        key: (old.get(key), new.get(key))
        for key in {**old, **new}
        if within(key, result_keys)
        and old.get(key) != new.get(key)
        and repr(old.get(key)) != repr(new.get(key))  # NaN is not equal to itself
        # Data may move: its fingerprint says whether it is the same.
        and not (
            key.startswith(("data.", "hooks.")) and is_path(tree, key, new.get(key) or old.get(key))
        )
    }


def _settings(config: Config) -> dict[str, Any]:
    tree = config.to_dict()
    tree["data"] = {name: tree["data"].get(name) for name in ("train", "val")}
    tree["eval"]["mode"] = config.eval.direction
    schedule = config.schedule
    counts_steps = schedule.warmup_steps or schedule.half_life_steps or config.train.weight_noise
    if config.optim.scaling == "none" and not (counts_steps or config.phases):  # nothing reads it
        tree["optim"]["reference_batch"] = None
    tree["batch"]["weighted"] = bool(config.batch.weighted)
    tree["cluster"]["threads"] = config.cluster.threads or 1
    if config.batch.unit == "examples" and not config.batch.bucket_sizes:
        tree["batch"]["size"] = config.batch.limit
    for section in (tree["train"], tree["eval"]):
        if section["max_examples"] is None:  # so that runs from before the key keep their digest
            del section["max_examples"]
    tree["phases"] = phases = config.phase_nodes()
    return flatten(tree) | {"phases": list(phases)}  # their order counts too


def _refuse_unless_allowed(changes: dict[str, tuple[Any, Any]], config: Config) -> None:
    lines = {key: f"{key}: {old} -> {new}" for key, (old, new) in sorted(changes.items())}
    if refused := [key for key in lines if not within(key, config.run.allow_changes)]:
        listed = "".join(f"\n  {lines[key]}" for key in refused)
        allow = ",".join([*config.run.allow_changes, *refused])
        places = "run.dir and checkpoint.mirror" if config.checkpoint.mirror else "run.dir"
        raise UsageError(
            f"{config.run.dir} holds a run whose result these changes would alter:{listed}\n"
            f"To go on with them, add 'run.allow_changes=[{allow}]'. To go on with the run's own "
            f"settings, use --config-path {config.run.dir}. To start afresh, use another {places}."
        )
    for line in lines.values():
        log.warning(f"Changed since the checkpoint, as allowed: {line}")
