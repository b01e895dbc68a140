"""Build a config's datasets on every rank, preparing each once per disk."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from filelock import FileLock

from hvdtrain.activity import phase
from hvdtrain.config.checks import refuse
from hvdtrain.config.paths import paths_in
from hvdtrain.config.targets import accepts, build, locate, node_problems
from hvdtrain.data.mixed_source import MixedSource
from hvdtrain.data.source import Source
from hvdtrain.distributed.disks import disk_of
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError, file_error
from hvdtrain.files import cache_folder
from hvdtrain.mixture import Mixture
from hvdtrain.seeding import derive, reseed

log = logging.getLogger(__name__)


def open_source(
    world: World,
    node: dict[str, Any],
    where: str,
    seed: int,
    offered: Mapping[str, Any],
    needs_sizes: bool = False,
) -> Source:
    # The constructor may split or subsample at random.
    reseed(derive(seed, "dataset"))
    with world.fail_together(), _as_usage_error(where):
        dataset = build(node, where, offered)
    if isinstance(dataset, Mixture):
        return _open_mixture(world, dataset, where, seed, offered, needs_sizes)
    return adopt_source(world, lambda: dataset, where, node, seed, needs_sizes)


def adopt_source(
    world: World,
    make: Callable[[], Any],
    where: str,
    node: dict[str, Any] | None = None,
    seed: int = 0,
    needs_sizes: bool = False,
) -> Source:
    with world.fail_together(), _as_usage_error(where):
        source = Source(make(), where, needs_sizes)
    for name in () if source.offers("collate") else ("collate_fn", "collater", "collator"):
        if source.offers(name):
            log.warning(f"{where} has a method {name}, which is never called. Name it collate.")
    if source.offers("prepare"):
        _prepare(world, source, node or {}, seed)
    with world.fail_together(), _as_usage_error(where):
        source.length, source.sizes  # noqa: B018 - read now, to fail together
    return source


def _open_mixture(
    world: World,
    mixture: Mixture,
    where: str,
    seed: int,
    offered: Mapping[str, Any],
    needs_sizes: bool,
) -> Source:
    with world.fail_together():
        nodes = _source_nodes(mixture, where)
    sources = {}
    for name, node in nodes.items():
        key = f"{where}.sources.{name}"
        if "_target_" in node:
            sources[name] = open_source(world, node, key, seed, offered, needs_sizes)
        else:
            make = functools.partial(build, node["dataset"], key, offered)
            sources[name] = adopt_source(world, make, key, None, seed, needs_sizes)
        with world.fail_together():
            # So later sources use the first one's tokenizer or classes, as evaluation sets do.
            offered = {**sources[name].metadata(), **offered}
    return MixedSource(mixture, sources, where)


def _source_nodes(mixture: Mixture, where: str) -> dict[str, dict[str, Any]]:
    if where != "data.train":
        remedy = "Name each set by itself: data.val.NAME" if "val" in where else "List its sources"
        raise UsageError(f"{where} is a Mixture, but only data.train may be one. {remedy}.")
    nodes, problems = {}, []
    unused = {name for name, value in mixture.shared.items() if value is not None}
    for name, node in mixture.sources.items():
        key, target = f"{where}.sources.{name}", node.get("_target_", mixture.default)
        if list(node) == ["dataset"]:
            nodes[name] = node
        elif not target:
            problems.append(f"{key} needs a _target_, the dotted name of its class.")
        else:
            shared = {k: v for k, v in mixture.shared.items() if accepts(locate(target, key), k)}
            nodes[name], unused = {"_target_": target, **shared, **node}, unused - set(shared)
            problems += node_problems(nodes[name], key)
    unknown = [
        f"{where}.{name} is an argument of no source. Check its spelling, or remove it."
        for name in sorted(unused)
    ]
    refuse(problems or unknown)
    return nodes


def _prepare(world: World, source: Source, node: dict[str, Any], seed: int) -> None:
    locks = cache_folder() / "locks"
    with world.fail_together(), _as_usage_error("The cache folder (HVDTRAIN_CACHE)"):
        locks.mkdir(parents=True, exist_ok=True)
    disks = world.allgather([disk_of(path) for path in (".", str(locks), *paths_in(node))])
    lock = FileLock(locks / hashlib.sha256(repr(node).encode()).hexdigest()[:24])
    leads = disks.index(disks[world.rank]) == world.rank
    # Rank 0 goes first, since the others may share some of its disks, though not all.
    for my_turn in (world.rank == 0, leads and world.rank != 0):
        with world.fail_together(), _as_usage_error(source.where):
            if my_turn:
                with phase(f"preparing {source.where}", long_running=True), lock:
                    for prepare in source.methods("prepare"):
                        reseed(derive(seed, "prepare"))
                        prepare()


@contextlib.contextmanager
def _as_usage_error(where: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Check the path, and that every host has the files."
        raise file_error(f"{where} cannot be opened: {error}.", remedy, error) from error
