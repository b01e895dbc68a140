"""Remote shards on the local disk, up to a limit. All processes of a host share them."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from hvdtrain.config.schema import LoaderConfig
from hvdtrain.data.formats.remote import note_progress
from hvdtrain.files import cache_folder

_limit = [LoaderConfig().cache_gb * 1e9]


def set_limit(gigabytes: float) -> None:
    """Set the limit for the datasets that are built from now on."""
    _limit[0] = gigabytes * 1e9


@dataclass(frozen=True)
class ShardCache:
    """The shard that was used longest ago makes room for a new one."""

    folder: Path
    limit: float

    @classmethod
    def of_host(cls) -> "ShardCache":
        return cls(cache_folder() / "remote", _limit[0])

    def held_bytes(self) -> int:
        with self._lock("all"):
            return sum(file.stat().st_size for file in self.folder.glob("shards/*"))

    def touch(self, name: str) -> bool:
        """Count a shard as just used. Returns whether it is there."""
        try:
            # The kernel's own stamp is too coarse to order the shards of one step.
            os.utime(self.folder / "shards" / name, ns=(now := time.time_ns(), now))
        except FileNotFoundError:
            return False
        return True

    def open(self, name: str, size: int, make: Callable[[Path], Path]) -> int:
        """Return a descriptor, which stays good if the shard is evicted.

        `make` gets an empty folder and up to `size` bytes, and returns the shard's file in there.
        """
        while True:
            self.touch(name)
            with contextlib.suppress(FileNotFoundError):
                return os.open(self.folder / "shards" / name, os.O_RDONLY)
            with contextlib.suppress(Timeout):
                if (descriptor := self.fill(name, size, make, wait=5)) is not None:
                    return descriptor
            note_progress()  # whoever has the lock gives up in time

    def fill(self, name: str, size: int, make: Callable[[Path], Path], wait: float) -> int | None:
        """Make a shard and open it, unless it is there. Raises Timeout if another is making it."""
        with self._lock(name).acquire(wait):
            return None if self.touch(name) else self._store(name, size, make)

    def replace(self, name: str, size: int, make: Callable[[Path], Path]) -> None:
        with self._lock(name):
            os.close(self._store(name, size, make))

    def _store(self, name: str, size: int, make: Callable[[Path], Path]) -> int:
        with self._reserved(name, size) as scratch:
            descriptor = os.open(made := make(scratch), os.O_RDONLY)
            os.fsync(descriptor)
            with self._lock("all"):
                # Unpacking may have made it larger than was known.
                self._evict(max(size, os.fstat(descriptor).st_size) - size)
                made.replace(self.folder / "shards" / name)
                self.touch(name)
                shutil.rmtree(scratch)
        return descriptor

    @contextlib.contextmanager
    def _reserved(self, name: str, size: int) -> Iterator[Path]:
        scratch = self.folder / "coming" / f"{name}.{size}"
        with self._lock("all"):
            for each in ("shards", "coming"):
                (self.folder / each).mkdir(exist_ok=True)
            for left_over in (self.folder / "coming").glob(f"{name}.*"):
                shutil.rmtree(left_over)
            self._evict(size)
            scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _evict(self, needed: int) -> None:
        for scratch in (self.folder / "coming").iterdir():
            name, _, size = scratch.name.partition(".")
            try:
                with self._lock(name).acquire(0):  # so its job was killed
                    shutil.rmtree(scratch, ignore_errors=True)
            except Timeout:
                needed += int(size)
        held = [(file.stat(), file) for file in (self.folder / "shards").iterdir()]
        excess = needed + sum(status.st_size for status, _ in held) - self.limit
        for status, file in sorted(held, key=lambda each: each[0].st_mtime_ns):
            if excess <= 0:
                return
            file.unlink()
            excess -= status.st_size

    def _lock(self, name: str) -> FileLock:
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "locks" / name)
