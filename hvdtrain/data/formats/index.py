"""Shards, each with an index in the cache, since the data's folder may be read-only."""

import contextlib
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
from filelock import FileLock, Timeout

from hvdtrain.children import process_pool
from hvdtrain.data.formats.finding import Choice, File, find_shards, without_sidecars
from hvdtrain.data.formats.remote import RemoteFile
from hvdtrain.data.formats.shard_cache import ShardCache
from hvdtrain.errors import FetchError, UsageError
from hvdtrain.files import cache_folder, replace_file, replacing, short_hash
from hvdtrain.text import byte_size, plural

log = logging.getLogger(__name__)

_VERSION = 2
# Starting workers takes longer than indexing this much.
_WORTH_WORKERS = 2**28

# A row of whole numbers for each record, and JSON metadata. A row starts with offset and length.
Index = tuple[Any, Any]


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
    """`scan(file, *arguments)` returns a shard's index.

    `is_uncompressed` judges a shard by its first bytes.
    """

    scan: Callable[..., Index]
    is_uncompressed: Callable[[bytes], bool]
    arguments: tuple[Any, ...] = ()


class Shard:
    """A file, here or at a URL. Its records are read from it, or from what it is converted to.

    A local file's conversion is kept. What is read of a remote one is in the `ShardCache`.
    """

    # Whether the conversion depends on the `settings`, as tokens do and unpacking does not.
    converts_by_settings = False

    def __init__(self, path: File, settings: Any) -> None:
        self.path, self.cache = path, ShardCache.of_host()
        self._settings = hashlib.sha256(ascii(settings).encode()).hexdigest()[:12]
        self._root = cache_folder() / "shards"

    def needs_conversion(self, file: Path) -> bool:
        return False

    def convert(self, file: Path, target: BinaryIO) -> Index | None:
        """Write what is to be read. Returns its index, or None if that needs a `scan`."""
        raise NotImplementedError

    def scan(self, file: Path) -> Index:
        raise NotImplementedError

    def quick_index(self) -> Index | None:
        """Return the index, if that needs no more than a few of the file's bytes."""
        return None

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, RemoteFile)

    @property
    def size(self) -> int:
        return self.path.size if isinstance(self.path, RemoteFile) else self.path.stat().st_size

    @cached_property
    def index(self) -> Path:
        return self._folder / f"{self._stamp}.{self._settings}.npz"

    @cached_property
    def local_file(self) -> Path:
        """The file that a local shard's offsets refer to."""
        assert isinstance(self.path, Path)
        ending = self._settings if self.converts_by_settings else "unpacked"
        converted = self._folder / f"{self._stamp}.{ending}"
        return converted if self.needs_conversion(self.path) else self.path

    @property
    def is_ready(self) -> bool:
        return self.index.exists() and (self.is_remote or self.local_file.exists())

    @cached_property
    def cached_bytes(self) -> int:
        """The room that an indexed remote shard takes in the cache."""
        with np.load(self.index) as saved:
            return int(saved["bytes"])

    def bytes_to_convert(self) -> int:
        return 0 if self.is_remote or self.local_file.exists() else self.size

    def build(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"):  # another job may have the same shard
            if self.is_ready:
                return
            for stale in self._folder.glob("[0-9.]*"):
                if not stale.name.startswith(f"{self._stamp}."):
                    stale.unlink(missing_ok=True)
            if found := self.quick_index():
                self._write_index(found, self.size)
            elif isinstance(self.path, Path):
                self._write_index(self._prepared(self.path, self.local_file), 0)
            else:
                self.cache.replace(self._name, self.size, self._fetched)

    def load(self) -> Index:
        with np.load(self.index) as saved:
            return saved["rows"], json.loads(saved["notes"].item())

    def read(self, offset: int, length: int) -> bytes:
        if self.is_remote:
            descriptor = self.cache.open(self._name, self.room, self._fetched)
        else:
            descriptor = os.open(self.local_file, os.O_RDONLY)
        try:
            return os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)

    def touch(self) -> bool:
        """Keep a remote shard in the cache a while longer. Returns whether it is there."""
        return self.cache.touch(self._name)

    def fetch(self) -> None:
        """Bring a remote shard into the cache, unless another process is doing that."""
        with contextlib.suppress(Timeout):
            if (descriptor := self.cache.fill(self._name, self.room, self._fetched, 0)) is not None:
                os.close(descriptor)

    @cached_property
    def _folder(self) -> Path:
        place = self.path.resolve() if isinstance(self.path, Path) else self.path.url
        return self._root / hashlib.sha256(os.fsencode(place)).hexdigest()[:24]

    @cached_property
    def _stamp(self) -> str:
        if isinstance(self.path, RemoteFile):
            return f"{self.size}-{short_hash(self.path.version)}"
        return f"{self.size}-{self.path.stat().st_mtime_ns}"

    @cached_property
    def _name(self) -> str:
        return short_hash(self._folder.name, self.index.name)

    @property
    def room(self) -> int:
        """The bytes that are set aside while it is fetched."""
        return max(self.size, self.cached_bytes)

    def _fetched(self, scratch: Path) -> Path:
        assert isinstance(self.path, RemoteFile)
        # Readers go by the file's suffix.
        self.path.download(file := scratch / f"fetched-{self.path.name[-100:]}")
        target = scratch / "converted" if self.needs_conversion(file) else file
        if not self.index.exists():
            self._write_index(self._prepared(file, target), target.stat().st_size)
        elif target != file:
            with target.open("wb") as stream:
                again = self.convert(file, stream)
            if again and json.loads(json.dumps(again[1])) != self.load()[1]:
                raise FetchError(
                    f"{self.path} gives other data now than when it was indexed. Delete "
                    f"{self._folder} on every host, and run the job again.",
                    2,
                )
        return target

    def _prepared(self, file: Path, target: Path) -> Index:
        try:
            found = None
            if not target.exists() or (self.converts_by_settings and target != file):
                with replacing(target) as stream:
                    found = self.convert(file, stream)
            return found or self.scan(target)
        except CorruptError as error:
            raise error.about(self.path) from None
        except UsageError as error:
            raise UsageError(str(error).replace(str(file), str(self.path))) from error

    def _write_index(self, index: Index, size: int) -> None:
        content, (rows, metadata) = io.BytesIO(), index
        notes = np.array(json.dumps(metadata))
        np.savez(content, rows=np.array(rows, np.int64), notes=notes, bytes=size)
        replace_file(self.index, content.getvalue())


class RecordShard(Shard):
    """Records in a file that may be compressed as a whole."""

    def __init__(self, path: File, format: Format) -> None:
        super().__init__(path, (_VERSION, format.scan.__qualname__, format.arguments))
        self._format = format

    def needs_conversion(self, file: Path) -> bool:
        with file.open("rb") as stream:
            start = stream.read(512)
        zlib_mark = start[:1] == b"\x78" and int.from_bytes(start[:2], "big") % 31 == 0
        return not self._format.is_uncompressed(start) and (start[:2] == b"\x1f\x8b" or zlib_mark)

    def convert(self, file: Path, target: BinaryIO) -> None:
        with file.open("rb") as packed:
            target.writelines(_inflated(packed))

    def scan(self, file: Path) -> Index:
        try:
            with file.open("rb") as stream:
                return self._format.scan(stream, *self._format.arguments)
        except LookupError as error:
            raise UsageError(f"In the shard {self.path}, {error.args[0]}") from None

    def bytes_to_convert(self) -> int:
        if not (size := super().bytes_to_convert()):
            return 0
        with open(str(self.path), "rb") as file:
            is_gzip = file.read(2) == b"\x1f\x8b"
            file.seek(max(size - 4, 0))
            # gzip states the size modulo 4 GiB. A cut file states nonsense, so trust has a limit.
            stated = int.from_bytes(file.read(4), "little") if is_gzip else 0
        return max(size, min(stated, 20 * size))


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
    """The records of several shards, by number. `kind` is their format, or makes each `Shard`."""

    def __init__(
        self,
        paths: str | Sequence[str],
        kind: Format | Callable[[File], Shard],
        choose: Choice = without_sidecars,
    ) -> None:
        files = find_shards(paths, choose)
        made = {f: RecordShard(f, kind) if isinstance(kind, Format) else kind(f) for f in files}
        self.shards = [made[file] for file in files]

    def stale(self) -> list[Shard]:
        """Return the shards that have no index yet, if the cache has room for them."""
        stale = [shard for shard in dict.fromkeys(self.shards) if not shard.is_ready]
        cache_folder().mkdir(parents=True, exist_ok=True)
        needed = sum(shard.bytes_to_convert() for shard in stale)
        if needed > (free := shutil.disk_usage(cache_folder()).free):
            raise UsageError(
                f"Unpacking the shards takes about {byte_size(needed)}, but {cache_folder()} has "
                f"{byte_size(free)} free. Set HVDTRAIN_CACHE to a larger disk, or unpack them."
            )
        if remote := [shard for shard in stale if shard.is_remote]:
            size = byte_size(sum(shard.size for shard in remote))
            log.info(
                f"Indexing {plural(len(remote), 'remote shard')} ({size}), once for this host."
            )
        return stale

    def prepare(self) -> None:
        stale = self.stale()
        workers = min(len(stale), len(os.sched_getaffinity(0)), 16)
        if largest := max((shard.size for shard in stale if shard.is_remote), default=0):
            workers = min(workers, int(stale[0].cache.limit // largest))
        if workers < 2 or sum(shard.size for shard in stale) < _WORTH_WORKERS:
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
        tables, metadata = zip(*(shard.load() for shard in self.shards), strict=True)
        numbers = np.repeat(np.arange(len(tables), dtype=np.int32), list(map(len, tables)))
        rows = np.concatenate([table for table in tables if len(table)] or [np.zeros((0, 2))])
        return rows, numbers, list(metadata)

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
        return self.shard_of(index).read(*self.rows[index, :2].tolist())

    def shard_of(self, index: int) -> Shard:
        return self.shards[self.shard_numbers[index]]

    def name(self, index: int) -> str:
        return f"{self.shard_of(index).path}@{self.rows[index, 0]}"
