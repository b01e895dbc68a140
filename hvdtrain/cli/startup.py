"""What every rank does first: take its device, and open the data."""

import logging
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

from hvdtrain.config.schema import Config
from hvdtrain.data.fetcher import check_cache_fits
from hvdtrain.data.formats import shard_cache
from hvdtrain.data.loader import LoaderOptions
from hvdtrain.data.opening import open_source
from hvdtrain.data.plan import EpochPlan
from hvdtrain.data.plan_memory import check_plan_fits
from hvdtrain.data.source import Source
from hvdtrain.data.subset import evaluation_subset, training_subset
from hvdtrain.distributed import preflight
from hvdtrain.distributed.device import set_up_devices
from hvdtrain.distributed.memory import room_on_host
from hvdtrain.distributed.placement import Placement
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.monitor import first_screen
from hvdtrain.text import some
from hvdtrain.training.losses import batch_for_training

log = logging.getLogger(__name__)


@dataclass
class Data:
    train: Source
    val: dict[str, Source]
    plan: EpochPlan
    metadata: dict[str, Any]
    fingerprints: dict[str, str]


def set_up_rank(world: World, config: Config) -> tuple[list[Placement], LoaderOptions]:
    """Give every rank its device. Returns all placements, and how this rank loads data."""
    preflight.check_software(world)
    preflight.check_config(world, config)
    job_placement = set_up_devices(world, config)
    first_screen.show_cluster(world, job_placement.ranks)
    for line in job_placement.links:
        log.info(f"  {line}")
    for warning in job_placement.warnings + job_placement.link_warnings:
        log.warning(warning)
    placement = job_placement.ranks[world.rank]
    # An exact run must not depend on whether the rank or a worker did the loading.
    threads = placement.threads if config.train.exact else 1
    device = torch.device(placement.device)
    return job_placement.ranks, LoaderOptions(
        device,
        config.seed,
        placement.workers,
        config.loader.prefetch,
        threads,
        config.batch.keep_on_host,
        split=1 if config.batch.split == "auto" else config.batch.split,
    )


def open_data(world: World, config: Config, saved_metadata: dict[str, Any]) -> Data:
    # A resumed run keeps its tokenizer and classes, whatever would be made of the data today.
    train = open_set(world, config, config.data["train"], "data.train", saved_metadata)
    with world.fail_together():
        metadata = train.metadata()
    val = open_val(world, config, metadata)
    sets = train, *val.values()
    with world.fail_together():
        # A resume compares the whole sets, and the keys that choose their subsets.
        fingerprints = {each.where: each.whole.fingerprint() for each in sets}
        subsets = {each.where: each.fingerprint() for each in sets if each is not each.whole}
    preflight.check_data(world, fingerprints | subsets)
    with world.fail_together():
        epochs = None if config.train.max_steps else config.train.epochs
        plan = train.plan(batch_for_training(config), config.seed, epochs)
        plan.check_fits(train.where)
        check_cache_fits(train, config.batch)
    return Data(train, val, plan, metadata, fingerprints)


def open_set(
    world: World, config: Config, node: dict[str, Any], where: str, metadata: dict[str, Any]
) -> Source:
    shard_cache.set_limit(config.loader.cache_gb)
    source = open_source(world, node, where, config.seed, metadata, config.batch.needs_sizes)
    free = room_on_host(world)
    with world.fail_together():
        if where == "data.train":
            source = training_subset(source, config.train.max_examples, config.batch)
        else:
            source = evaluation_subset(source, config.eval.max_examples)
        check_plan_fits(source, config, world.hosts.count(world.hosts[world.rank]), free)
    return source


def open_val(world: World, config: Config, metadata: dict[str, Any]) -> dict[str, Source]:
    val = {}
    for name, node in config.val_nodes().items():
        val[name] = source = open_set(world, config, node, f"data.val.{name}".rstrip("."), metadata)
        with world.fail_together():
            if source.offers("class_names"):
                _check_class_order(node.get("classes"), metadata.get("classes"), source.where)
    return val


def _check_class_order(listed: Any, trained: Any, where: str) -> None:
    """A set whose classes are listed in the config numbers its labels by that list."""
    if not (isinstance(listed, list) and isinstance(trained, list)):
        return
    listed, trained = list(map(str, listed)), list(map(str, trained))
    moved = {name for name, same in zip_longest(listed, trained) if name != same}
    if moved.intersection(trained):
        raise UsageError(
            f"{where}.classes is {some(listed)}, but the model is trained on {some(trained)}, in "
            "that order. Remove the key, or list the classes in that order."
        )
