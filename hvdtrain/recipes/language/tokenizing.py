"""Tokenize a data file once, into a file of the cache."""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np

from hvdtrain import UsageError
from hvdtrain.children import process_pool
from hvdtrain.data.formats.finding import File
from hvdtrain.data.formats.index import Index, Shard, ShardSet
from hvdtrain.recipes.huggingface import tokens
from hvdtrain.recipes.language.forms import RowError
from hvdtrain.text import byte_size, plural, some

log = logging.getLogger(__name__)

_VERSION = 1
# Starting workers takes longer than tokenizing this much.
_WORTH_WORKERS = 2**25
_BATCH_CHARACTERS, _BATCH_ROWS, _MOST_WORKERS = 2**19, 4096, 32
_PLACES_KEPT = 3

# A row's line or number in its file, and its content.
Row = tuple[int, Any]


@dataclass
class Encoded:
    """What some rows came to. `records` has a row of the index for each, without its offset."""

    content: bytes = b""
    records: list[tuple[int, ...]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    # The lines that were cut or left out, by the words that say so.
    remarks: dict[str, list[int]] = field(default_factory=dict)

    def remark(self, words: str, line: int) -> None:
        self.remarks.setdefault(words, []).append(line)


@dataclass
class Encoder:
    """Turns rows into tokens. It travels to other processes without its tokenizer."""

    name: str = field(repr=False)
    digest: str
    ids: int
    encoding: str

    @classmethod
    def of(cls, name: str, tokenizer: Any, encoding: str, *settings: Any) -> Any:
        if not tokenizer.is_fast:
            raise UsageError(f"{name} has no tokenizer.json. Save it with the tokenizers library.")
        made = cls(name, tokens.digest(tokenizer), tokens.id_count(tokenizer), encoding, *settings)
        vars(made)["tokenizer"] = tokenizer
        return made

    @cached_property
    def tokenizer(self) -> Any:
        return _loaded(self.name, self.digest)

    @cached_property
    def settings(self) -> str:
        """All that the tokens depend on."""
        rules = hashlib.sha256(self.tokenizer.backend_tokenizer.to_str().encode()).hexdigest()
        return ascii((_VERSION, self, rules, self.tokenizer.special_tokens_map))

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k in self.__dataclass_fields__}

    def rows(self, file: Path) -> Iterator[Row]:
        raise NotImplementedError

    def encode(self, file: Path, rows: list[Row]) -> Encoded:
        raise NotImplementedError


@functools.lru_cache(maxsize=4)
def _loaded(name: str, digest: str) -> Any:
    return tokens.load_tokenizer(name)


@contextlib.contextmanager
def blaming(file: object, line: int) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise UsageError(f"{file}:{line} {error}") from error


class TokenizedShard(Shard):
    converts_by_settings = True
    # While `tokenize` runs: its worker processes, and how many batches may wait for them.
    workers: ClassVar[tuple[Executor, int] | None] = None

    def __init__(self, path: File, encoder: Encoder) -> None:
        super().__init__(path, encoder.settings)
        self._encoder = encoder

    def needs_conversion(self, file: Path) -> bool:
        return True

    def convert(self, file: Path, target: BinaryIO) -> Index:
        encode = functools.partial(self._encoder.encode, file)
        tables, offset, digest, total = [], 0, hashlib.sha256(), Encoded()
        for part in self._mapped(encode, _batches(self._encoder.rows(file))):
            if part.records:
                table = np.array(part.records, np.int64)
                starts = offset + np.cumsum(table[:, 0]) - table[:, 0]
                tables.append(np.column_stack([starts, table]))
            offset += target.write(part.content)
            digest.update(part.content)
            total.counts.update(part.counts)
            for words, lines in part.remarks.items():
                total.counts[words] += len(lines)
                total.remarks[words] = [*total.remarks.get(words, ()), *lines][:_PLACES_KEPT]
        notes = {"bytes": offset, "digest": digest.hexdigest(), "remarks": total.remarks}
        return np.concatenate(tables) if tables else [], notes | {"counts": total.counts}

    def _mapped(
        self, encode: Callable[[list[Row]], Encoded], batches: Iterable[list[Row]]
    ) -> Iterator[Encoded]:
        """`Executor.map` would read the whole file before it gave a result."""
        if not self.workers:
            yield from map(encode, batches)
            return
        (pool, most), waiting = self.workers, deque[Future[Encoded]]()
        for batch in batches:
            waiting.append(pool.submit(_in_one_thread, encode, batch))
            if len(waiting) > most:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def _in_one_thread(encode: Callable[[list[Row]], Encoded], batch: list[Row]) -> Encoded:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return encode(batch)


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    while True:
        batch, characters = [], 0
        for row in itertools.islice(rows, _BATCH_ROWS):
            batch.append(row)
            characters += len(row[1] if isinstance(row[1], str) else str(row[1]))
            if characters > _BATCH_CHARACTERS:
                break
        if not batch:
            return
        yield batch


def tokenize(shards: ShardSet) -> None:
    """Index the shards that need it, one after another and each on all cores."""
    stale = shards.stale()
    size = sum(shard.size for shard in stale if isinstance(shard, TokenizedShard))
    count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, size // (_WORTH_WORKERS // 4))
    if size:
        log.info(f"Tokenizing {some((shard.path for shard in stale), 2)} ({byte_size(size)}).")
    with contextlib.ExitStack() as stack:
        if count > 1 and size >= _WORTH_WORKERS:
            stack.callback((pool := process_pool(count)).shutdown, cancel_futures=True)
            stack.callback(setattr, TokenizedShard, "workers", None)
            TokenizedShard.workers = pool, 2 * count
        for shard in stale:
            shard.build()


def summed(shards: ShardSet, count: str) -> int:
    return sum(notes["counts"].get(count, 0) for notes in shards.metadata)


def warn_of_remarks(shards: ShardSet, noun: str) -> None:
    files = zip(shards.shards, shards.metadata, strict=True)
    if empty := [shard.path for shard, notes in files if not notes["bytes"]]:
        log.warning(f"There is nothing to train on or score in {some(empty, 3)}.")
    places: dict[str, list[str]] = {}
    for shard, notes in zip(shards.shards, shards.metadata, strict=True):
        for words, lines in notes["remarks"].items():
            places.setdefault(words, []).extend(f"{shard.path}:{line}" for line in lines)
    for words, found in places.items():
        count = summed(shards, words)
        rest = f" and {count - _PLACES_KEPT:,} more" * (count > _PLACES_KEPT)
        log.warning(f"{plural(count, noun)} {words}: {', '.join(found[:_PLACES_KEPT])}{rest}.")
