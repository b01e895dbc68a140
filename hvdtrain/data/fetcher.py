"""Fetch remote shards before the plan needs them."""

import contextlib
import logging
import shutil
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.formats.index import Shard, ShardSet
from hvdtrain.data.plan import Step
from hvdtrain.data.source import Source
from hvdtrain.errors import UsageError
from hvdtrain.text import byte_size, plural

log = logging.getLogger(__name__)


def remote_shards(source: Source) -> list[Shard]:
    """Return the shards of one source, if any of them is remote."""
    found = getattr(source.dataset, "shard_set", None)
    shards = found.shards if isinstance(found, ShardSet) else []
    return shards if any(shard.is_remote for shard in shards) else []


def _shards_to_fetch(source: Source) -> list[Shard]:
    if (shards := remote_shards(source)) and (in_use := source.shards_in_use()):
        shards = [shards[number] for number in in_use]
    return [shard for shard in shards if shard.is_remote]


def check_cache_fits(source: Source, batch: BatchConfig) -> None:
    """Refuse a plan that would fetch a shard again for each of its examples."""
    if not (parts := list(filter(None, map(_shards_to_fetch, source.parts)))):
        return
    sizes = [sorted((shard.cached_bytes for shard in part), reverse=True) for part in parts]
    cache, total = parts[0][0].cache, sum(map(sum, sizes))
    # Without shuffling, shards are read one after another.
    window = batch.shard_window or (None if batch.shuffle else 1)

    def in_use(count: int | None) -> int:
        return sum(sum(each[:count]) for each in sizes)

    if in_use(window) > cache.limit:
        # With room for two windows, the next is fetched while this one is read.
        fitting = [n for n in range(1, max(map(len, sizes))) if in_use(n) <= cache.limit]
        best = fitting[(len(fitting) - 1) // 2] if fitting else None
        remedy = f"Set batch.shard_window={best}, or raise" if best else "Raise"
        raise UsageError(
            f"{source.where} reads {byte_size(in_use(window))} of remote shards at a time, but the "
            f"cache holds {byte_size(cache.limit)}. {remedy} loader.cache_gb."
        )
    cache.folder.mkdir(parents=True, exist_ok=True)
    room = shutil.disk_usage(cache.folder).free + cache.held_bytes()
    if min(total, cache.limit) > room:
        raise UsageError(
            f"The remote shards would take {byte_size(min(total, cache.limit))} in {cache.folder}, "
            f"which has room for {byte_size(room)}. Lower loader.cache_gb, or set HVDTRAIN_CACHE "
            "to a folder on a larger disk."
        )
    log.info(
        f"Remote data: {plural(sum(map(len, sizes)), 'shard')}, {byte_size(total)}, through a "
        f"cache of {byte_size(cache.limit)} in {cache.folder}"
    )


class Fetcher:
    """A thread walks `steps`, which are numbered from `first`, ahead of the training.

    A host's ranks all do this, and each skips the shards that another is fetching.
    """

    def __init__(
        self, source: Source, steps: Iterable[Step], first: int, window: int | None
    ) -> None:
        self._source, self._steps, self._now = source, enumerate(steps, first), first
        self._shards = {part: remote_shards(part) for part in source.parts}
        self._most = sum(
            min(len(each), 2 * (window or len(each))) for each in self._shards.values()
        )
        self._epoch: int | None = None
        self._changed, self._is_closed = threading.Condition(), False
        # The shards of the steps from now to where the thread is, each with the last that needs it.
        self._needed: dict[Shard, int] = {}

    def __enter__(self) -> None:
        if self._most:
            threading.Thread(target=self._run, name="fetcher", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def reached(self, number: int, epoch: int) -> None:
        if self._most:
            with self._changed:
                self._now, self._epoch = number, epoch
                self._changed.notify()

    def _run(self) -> None:
        # Whoever reads the shard will meet the same error, and report it.
        with contextlib.suppress(Exception):
            for number, step in self._steps:
                for shard in self._shards_of(step):
                    if not self._wait_for_room(shard, number, step.epoch):
                        return
                    if shard not in self._needed and not shard.touch():
                        for other in self._needed:
                            other.touch()  # so that those which are done with make the room
                        shard.fetch()
                    self._needed[shard] = number

    def _shards_of(self, step: Step) -> Iterator[Shard]:
        for microbatch in step.microbatches:
            places = list(map(self._source.locate, microbatch.examples))
            if shards := self._shards[part := places[0][0]]:
                numbers = np.unique(part.shards_of(np.array([index for _, index in places])))
                yield from (shards[n] for n in numbers.tolist() if shards[n].is_remote)

    def _wait_for_room(self, shard: Shard, number: int, epoch: int) -> bool:
        def has_room() -> bool:
            self._epoch = epoch if self._epoch is None else self._epoch
            if number <= self._now or self._is_closed:
                return True
            if shard not in self._needed:
                self._needed = {each: n for each, n in self._needed.items() if n >= self._now}
                size = shard.room + sum(each.cached_bytes for each in self._needed)
                if size > shard.cache.limit or len(self._needed) >= self._most:
                    return False
            return epoch <= self._epoch + 1

        with self._changed:
            self._changed.wait_for(has_room)
        return not self._is_closed
