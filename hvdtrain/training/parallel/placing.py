"""Put a task on this rank's device: whole, or its shard."""

import contextlib
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from hvdtrain.config.schema import Config, TrainConfig
from hvdtrain.distributed.placement import shard_places
from hvdtrain.distributed.world import World
from hvdtrain.task import Task
from hvdtrain.training.building.blueprint import Blueprint
from hvdtrain.training.layout import Layout
from hvdtrain.training.optim.groups import Group

if TYPE_CHECKING:
    from hvdtrain.training.parallel.sharded.model import ShardedModel

log = logging.getLogger(__name__)


@dataclass
class Model:
    """`layout` describes the weights alone."""

    task: Task
    layout: Layout
    sharded: "ShardedModel | None" = None
    # The optimizer's, of the constructor's parameters, if those have been replaced since.
    groups: list[Group] | None = None


def construct(
    world: World, config: Config, metadata: dict[str, Any], device: torch.device
) -> Blueprint:
    with world.fail_together():
        return Blueprint.of(config, metadata, device, lazy=config.train.shard == "weights")


def place(
    blueprint: Blueprint,
    world: World,
    train: TrainConfig,
    device: torch.device,
    cleanup: contextlib.ExitStack,
) -> Model:
    """All ranks must call this."""
    model, places = Model(blueprint.task, Layout(world)), [0]
    with world.fail_together():
        if train.shard == "weights":
            places = shard_places(world.hosts, train.shard_within == "host")
        if not any(places):
            blueprint.whole(device)
    if any(places):
        # Imported late: FSDP2 takes a second or two.
        from hvdtrain.training.parallel.sharded.building import open_group, shard_model
        from hvdtrain.training.parallel.sharded.model import ShardedModel

        model.sharded = ShardedModel(model.task, open_group(world, device, places), train)
        cleanup.callback(model.sharded.close)
        shard_model(blueprint, model.sharded, train)
        model.layout.places, model.layout.replaced = places, dict(model.sharded.replaced)
    elif train.shard == "weights":
        alone = "The job has" if world.size == 1 else "Each host has"
        log.info(f"{alone} one rank, so train.shard=weights has no effect.")
    now = model.layout.replaced
    for meta, real in blueprint.replaced.items():
        now[meta] = now.get(real, real)
    return model
