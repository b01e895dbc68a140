"""Turn a blueprint into a sharded model, one unit at a time."""

import logging
from collections import Counter

import torch
from torch.nn import Module

from hvdtrain.checkpoint.replicas import broadcast_state, diverged_ranks
from hvdtrain.config.schema import TrainConfig
from hvdtrain.distributed.shard_group import ShardGroup
from hvdtrain.distributed.software import has_fsdp2
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.errors import UsageError
from hvdtrain.text import byte_size, plural, some
from hvdtrain.training.building.blueprint import Blueprint
from hvdtrain.training.parallel.sharded.blocks import find_units
from hvdtrain.training.parallel.sharded.model import ShardedModel

log = logging.getLogger(__name__)


def open_group(world: World, device: torch.device, places: list[int]) -> ShardGroup:
    with world.fail_together():
        if not has_fsdp2():
            raise UsageError(
                f"train.shard=weights needs torch 2.13 or later, not {torch.__version__}. Upgrade "
                "it and run hvdtrain setup, or set train.shard=optimizer."
            )
    return ShardGroup(world, device, places)


def shard_model(blueprint: Blueprint, model: ShardedModel, train: TrainConfig) -> None:
    """All ranks must call this."""
    task, pretrained, world = blueprint.task, blueprint.pretrained, model.group.world
    with world.fail_together():
        units = find_units(task, train.shard_units)
    _describe(blueprint, units, model.group)
    _equalize(blueprint, world, model.group.device)

    def shard(module: Module) -> None:
        if module in units:
            model.add(units[module], module, pretrained)

    with world.fail_together():
        blueprint.initialize(shard, model.as_if_whole)
        model.finish(pretrained)
        if blueprint.initializer:
            blueprint.initializer.require_all_set()
    with world.fail_together():
        model.connect()
    broadcast_state(world, {n: b for n, b in task.state_dict().items() if type(b) is torch.Tensor})


def _equalize(blueprint: Blueprint, world: World, device: torch.device) -> None:
    """Each rank keeps rows of its own copy, so the copies must be one model."""
    in_files = {n: blueprint.pretrained.in_file(p) for n, p in blueprint.task.named_parameters()}
    first_rows = {name: each[0] for name, each in in_files.items() if each is not None}
    ranks, names = diverged_ranks(world, first_rows)
    if ranks:
        raise SharedError(
            f"The pretrained weights on {world.name(*ranks)} differ from the other ranks' in "
            f"{some(names, 3)}. Give every host the same files, or name a revision.",
            exit_status=2,
        )
    in_memory = dict(enumerate(parameter.detach() for parameter in blueprint.in_memory))
    broadcast_state(world, in_memory, device)


def _describe(blueprint: Blueprint, units: dict[Module, str], group: ShardGroup) -> None:
    task, name = blueprint.task, type(blueprint.task).__name__
    total = sum(parameter.nbytes for parameter in task.parameters())
    rest = total - sum(p.nbytes for p in {p for unit in units for p in unit.parameters()})
    kinds = Counter(type(unit).__name__ for unit in units)
    listed = some(
        [*(f"{count} x {kind}" for kind, count in kinds.items()), f"{byte_size(rest)} more"], 5
    )
    hosts = f" on each of {plural(group.copies, 'host')}" * (group.copies > 1)
    log.info(f"Sharding: weights over {group.size} ranks{hosts}; units: {listed}")
    if not units:
        log.warning(
            f"{name} has no repeated blocks, so each pass gathers all its weights at once. Name "
            "large layers in train.shard_units."
        )
    if 2 * sum(parameter.nbytes for parameter in blueprint.in_memory) > total:
        log.warning(
            f"{name} is built whole in each rank's host memory ({byte_size(total)}) before it is "
            "sharded. To avoid that, give it a method initialize(module)."
        )
