"""`train.init_from`: start from another model's weights, and say what did not match."""

import logging
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch

from hvdtrain.checkpoint.export import read_weights
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.replicas import HOST
from hvdtrain.checkpoint.shards import Shard
from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.config.schema import TrainConfig, within
from hvdtrain.distributed.world import SharedError
from hvdtrain.errors import UsageError
from hvdtrain.task import Task
from hvdtrain.text import plural, some
from hvdtrain.training.frozen_base import FrozenBase, Record
from hvdtrain.training.loading import load_into

log = logging.getLogger(__name__)


def load_starting_weights(
    base: FrozenBase, train: TrainConfig, device: torch.device = HOST
) -> None:
    """Only rank 0 reads the source. All ranks must call this."""
    assert train.init_from
    task, layout, world, fitting = base.task, base.layout, base.layout.world, {}
    with world.fail_together():
        weights, left_out = read_weights(train.init_from) if world.rank == 0 else ({}, None)
    kept: Collection[str] = ()
    if left_out := world.broadcast_object(left_out):
        kept = _verified(base, left_out, train)
    with world.fail_together():
        if world.rank == 0:
            fitting = _fitting(task, train, weights, kept)
            if not layout.places:
                load_into(task, fitting, strict=False)
    if not layout.places:
        return
    shared = SharedSnapshot.of(world, Snapshot.view(fitting, {}) if world.rank == 0 else None)
    assert shared
    given = shared.take_weights(layout.shards(task.state_dict()), device)
    with world.fail_together():
        load_into(task, {n: v for n, v in given.items() if not isinstance(v, Shard)}, strict=False)


def _verified(base: FrozenBase, left_out: Record, train: TrainConfig) -> Collection[str]:
    """Return the frozen weights that the source has left out, and that the model has by itself."""
    sums = {n: each for n, each in left_out["checksums"].items() if not within(n, train.init_new)}
    if not sums.keys() <= base.task.state_dict().keys():
        raise SharedError(
            f"train.init_from={train.init_from} holds only what was trained on top of "
            f"{left_out['source']}. Give the model the same base and model.lora, or run hvdtrain "
            "export --merge, and name that folder in model.name.",
            exit_status=2,
        )
    own = base.record.get("settings") or {}
    if unlike := [
        f"{k}={v}" for k, v in (left_out.get("settings") or {}).items() if own.get(k, v) != v
    ]:
        raise SharedError(
            f"train.init_from={train.init_from} was trained with {' '.join(unlike)}, and its "
            "weights mean something else without that. Set it here too.",
            exit_status=2,
        )
    base.verify({**left_out, "checksums": sums})
    return sums.keys()


def _fitting(
    task: Task, train: TrainConfig, given: dict[str, Any], kept: Collection[str]
) -> dict[str, Any]:
    own = task.state_dict(keep_vars=True)
    given = _renamed(given, own)
    if unknown := [name for name in train.init_new if not any(within(key, [name]) for key in own)]:
        raise UsageError(f"train.init_new names {some(unknown)}, but the model has {some(own)}.")
    wanted = [key for key in own if not within(key, train.init_new)]
    fitting = {
        key: given[key] for key in wanted if key in given and _shape(given[key]) == _shape(own[key])
    }
    # A file holds tied weights once.
    loaded = {id(own[key]) for key in (*fitting, *kept)}
    faults = {
        key: f"is {_shape(given[key])} there and {_shape(own[key])} here"
        if key in given
        else "is missing"
        for key in wanted
        if id(own[key]) not in loaded and not key.endswith("num_batches_tracked")
    }
    unused = [key for key in given if key not in own]
    if faults:
        lines = "".join(f"\n  {key} {fault}" for key, fault in list(faults.items())[:12])
        more = f"\n  and {len(faults) - 12} more" if len(faults) > 12 else ""
        spare = (
            (f"\nThe starting weights have these, which the model lacks: {some(unused)}.")
            if unused
            else ""
        )
        layers = dict.fromkeys(
            [*train.init_new, *(key.rpartition(".")[0] or key for key in faults)]
        )
        remedy = f"'train.init_new=[{','.join(layers) if len(layers) <= 12 else 'NAME,...'}]'"
        raise UsageError(
            f"train.init_from={train.init_from} does not match the model:{lines}{more}{spare}\n"
            f"To start those afresh, as for a new head, add {remedy}."
        )
    fresh = f"; new: {some(key for key in own if key not in wanted)}" if train.init_new else ""
    log.info(f"Starting weights: {plural(len(fitting), 'tensor')} from {train.init_from}{fresh}")
    if unused:
        log.warning(
            f"These tensors of {train.init_from} are not loaded, since the model lacks them: "
            f"{some(unused)}."
        )
    return fitting


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if torch.is_tensor(value) else None


def _renamed(given: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """If no name matches, but they would with a prefix added or taken off, do that."""
    if given.keys() & own.keys():
        return given
    votes: Counter[tuple[str, str]] = Counter()
    for longer, shorter, adds in ((own, given, True), (given, own, False)):
        for key in longer:
            for cut in (place + 1 for place, letter in enumerate(key) if letter == "."):
                if key[cut:] in shorter:
                    votes[("", key[:cut]) if adds else (key[:cut], "")] += 1
    best = votes.most_common(2)
    if not best or (len(best) == 2 and best[0][1] == best[1][1]):
        return given
    old, new = best[0][0]
    change = f"gain the prefix {new!r}" if new else f"lose the prefix {old!r}"
    log.info(f"The names of the starting weights {change}, to match the task's.")
    return {new + key[len(old) :] if key.startswith(old) else key: v for key, v in given.items()}
