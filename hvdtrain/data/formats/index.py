"""Find shards, and keep an index of each in the cache, since the data's folder may be read-only."""

import glob
import hashlib
import io
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from braceexpand import braceexpand

from hvdtrain.children import process_pool
from hvdtrain.errors import UsageError
from hvdtrain.files import cache_folder, replace_file, replacing
from hvdtrain.text import byte_size, some

log = logging.getLogger(__name__)

_VERSION = 2
# Files that lie beside shards. A folder or a glob leaves them out.
_SIDECARS = (".json", ".txt", ".md", ".idx", ".index", ".csv", ".parquet", ".yaml", ".db", ".ini")
# Starting workers takes longer than indexing this much.
_WORTH_WORKERS = 2**28


class CorruptError(Exception):
    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(offset, problem)

    def about(self, shard: object) -> UsageError:
        offset, problem = self.args
        return UsageError(
            f"The shard {shard} is damaged at offset {offset}: {problem}. Copy it again."
        )


@dataclass(frozen=True)
class Format:
    """`scan(file, *arguments)` returns a row of whole numbers for each record, and JSON metadata.

    A row starts with the record's offset and length. `is_uncompressed` judges a shard by its
    first bytes.
    """

    scan: Callable[..., tuple[list[Any], Any]]
    is_uncompressed: Callable[[bytes], bool]
    arguments: tuple[Any, ...] = ()


def find_shards(paths: str | Sequence[str]) -> list[Path]:
    """Expand files, folders, globs and brace ranges such as train-{000..127}.tar, in order."""
    found = []
    for given in [paths] if isinstance(paths, str | Path) else paths:
        given = os.path.expanduser(given)
        for pattern in [given] if os.path.exists(given) else braceexpand(given):
            matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))
            files = [file for match in map(Path, matches) for file in _files_of(match, pattern)]
            if not files:
                raise UsageError(f"No shard is at {pattern}. Check the path on every host.")
            found += files
    return found


def _files_of(match: Path, pattern: str) -> list[Path]:
    if match.is_file() and match == Path(pattern):
        return [match]
    files = sorted(match.iterdir()) if match.is_dir() else [match]
    files = [f for f in files if f.name[0] not in "._" and f.suffix.lower() not in _SIDECARS]
    if broken := [f for f in files if not f.exists()]:
        raise UsageError(f"The shard {broken[0]} is a link to nothing. Mend or remove it.")
    if folders := [f.name for f in files if f.is_dir()]:
        log.warning(
            f"The folders in {match} are not searched for shards: {some(folders, 3)}. "
            f"To read them, add {match}/*/* to the path's list."
        )
    return [f for f in files if f.is_file()]


@dataclass(frozen=True)
class Shard:
    path: Path
    format: Format

    @cached_property
    def _cache_dir(self) -> Path:
        name = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:24]
        return cache_folder() / "shards" / name

    @cached_property
    def _stamp(self) -> str:
        status = self.path.stat()
        return f"{status.st_size}-{status.st_mtime_ns}"

    @cached_property
    def index(self) -> Path:
        scan_key = ascii((_VERSION, self.format.scan.__qualname__, self.format.arguments))
        digest = hashlib.sha256(scan_key.encode()).hexdigest()[:12]
        return self._cache_dir / f"{self._stamp}.{digest}.npz"

    @cached_property
    def compressed(self) -> bool:
        with self.path.open("rb") as file:
            start = file.read(512)
        zlib_mark = start[:1] == b"\x78" and int.from_bytes(start[:2], "big") % 31 == 0
        return not self.format.is_uncompressed(start) and (start[:2] == b"\x1f\x8b" or zlib_mark)

    @cached_property
    def uncompressed_path(self) -> Path:
        """The file that the offsets refer to."""
        return self._cache_dir / f"{self._stamp}.unpacked" if self.compressed else self.path

    @property
    def is_ready(self) -> bool:
        return self.index.exists() and self.uncompressed_path.exists()

    def bytes_to_unpack(self) -> int:
        if self.uncompressed_path.exists():
            return 0
        with self.path.open("rb") as file:
            is_gzip, size = file.read(2) == b"\x1f\x8b", file.seek(-4, os.SEEK_END) + 4
            # gzip states the size modulo 4 GiB. A cut file states nonsense, so trust has a limit.
            stated = int.from_bytes(file.read(4), "little") if is_gzip else 0
        return max(size, min(stated, 20 * size))

    def build(self) -> None:
        self._cache_dir.mkdir(parents=True, exist_ok=True)
        for stale in self._cache_dir.glob("[0-9]*"):
            if not stale.name.startswith(f"{self._stamp}."):
                stale.unlink(missing_ok=True)
        try:
            if not self.uncompressed_path.exists():
                with self.path.open("rb") as packed, replacing(self.uncompressed_path) as unpacked:
                    unpacked.writelines(_inflated(packed))
            with self.uncompressed_path.open("rb") as file:
                rows, metadata = self.format.scan(file, *self.format.arguments)
        except CorruptError as error:
            raise error.about(self.path) from None
        except LookupError as error:
            raise UsageError(f"In the shard {self.path}, {error.args[0]}") from None
        content = io.BytesIO()
        np.savez(content, rows=np.array(rows, np.int64), notes=np.array(json.dumps(metadata)))
        replace_file(self.index, content.getvalue())


def _inflated(packed: BinaryIO) -> Iterator[bytes]:
    stream, offset, data = zlib.decompressobj(zlib.MAX_WBITS | 32), 0, b""
    while data := data or packed.read(2**16):
        if stream.eof:  # gzip files may be joined end to end, or padded with zeros
            if not (data := data.lstrip(b"\0")):
                continue
            stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        try:
            yield stream.decompress(data)
        except zlib.error as error:
            raise CorruptError(
                offset, f"its compression is corrupt from about there ({error})"
            ) from None
        offset, data = packed.tell(), stream.unused_data
    if not stream.eof:
        raise CorruptError(offset, "it is cut short")


class ShardSet:
    """The records of several shards, by number."""

    def __init__(self, paths: str | Sequence[str], format: Format) -> None:
        self.shards = [Shard(path, format) for path in find_shards(paths)]

    def prepare(self) -> None:
        stale = [shard for shard in dict.fromkeys(self.shards) if not shard.is_ready]
        cache_folder().mkdir(parents=True, exist_ok=True)
        needed, free = (
            sum(map(Shard.bytes_to_unpack, stale)),
            shutil.disk_usage(cache_folder()).free,
        )
        if needed > free:
            raise UsageError(
                f"Unpacking the shards takes about {byte_size(needed)}, but {cache_folder()} has "
                f"{byte_size(free)} free. Set HVDTRAIN_CACHE to a larger disk, or unpack them."
            )
        workers = min(len(stale), len(os.sched_getaffinity(0)), 16)
        if workers < 2 or sum(shard.path.stat().st_size for shard in stale) < _WORTH_WORKERS:
            for shard in stale:
                shard.build()
            return
        with process_pool(workers) as pool:
            try:
                list(pool.map(Shard.build, stale))
            finally:
                pool.shutdown(cancel_futures=True)

    @cached_property
    def _loaded(self) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        if not all(shard.is_ready for shard in self.shards):
            self.prepare()
        tables, metadata = [], []
        for shard in self.shards:
            with np.load(shard.index) as saved:
                tables.append(saved["rows"])
                metadata.append(json.loads(saved["notes"].item()))
        numbers = np.repeat(np.arange(len(tables), dtype=np.int32), list(map(len, tables)))
        rows = np.concatenate([table for table in tables if len(table)] or [np.zeros((0, 2))])
        return rows, numbers, metadata

    @property
    def rows(self) -> np.ndarray:
        return self._loaded[0]

    @property
    def shard_numbers(self) -> np.ndarray:
        return self._loaded[1]

    @property
    def metadata(self) -> list[Any]:
        return self._loaded[2]

    def read(self, index: int) -> bytes:
        offset, length = self.rows[index, :2].tolist()
        with self.shard_of(index).uncompressed_path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)

    def shard_of(self, index: int) -> Shard:
        return self.shards[self.shard_numbers[index]]

    def name(self, index: int) -> str:
        return f"{self.shard_of(index).path}@{self.rows[index, 0]}"
