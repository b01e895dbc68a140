"""A file of records that grows with the run, and outlasts a full disk."""

import os
import shutil
import threading
from collections import deque
from pathlib import Path
from typing import BinaryIO

from hvdtrain.files import append_whole, replacing


class Appender:
    """Records that the disk refuses wait in memory, and go first at the next try.

    The first record makes the file. Any thread may call.
    """

    def __init__(self, path: Path, keep_open: bool = True) -> None:
        self.name, self._path, self._keep_open = path.name, path, keep_open
        self._file: BinaryIO | None = None
        self._waiting = deque[bytes]()
        self._is_away = False
        self._lock = threading.RLock()

    def append(self, record: bytes) -> None:
        self._waiting.append(record)
        self.write_waiting()

    def write_waiting(self) -> None:
        with self._lock:
            while self._waiting:
                record = self._waiting.popleft()
                try:
                    append_whole(self._open(), record)
                except OSError:
                    self._waiting.appendleft(record)
                    raise
                finally:
                    if not self._keep_open:
                        self._close_file()

    def sync(self) -> None:
        """Do what has failed so far, and force an open file onto the disk."""
        with self._lock:
            if self._is_away:
                self.move_back()
            self.write_waiting()
            if not self._file:
                return
            descriptor = os.dup(self._file.fileno())
        try:
            os.fsync(descriptor)  # without the lock, so that no step waits for it
        finally:
            os.close(descriptor)

    def move_back(self) -> None:
        """Make the file again, after it was moved or deleted. Being open, it can still be read."""
        with self._lock:
            if not self._file:
                return
            self._is_away = True
            self._path.parent.mkdir(exist_ok=True)
            with (
                open(f"/proc/self/fd/{self._file.fileno()}", "rb") as old,
                replacing(self._path) as new,
            ):
                shutil.copyfileobj(old, new)
            self._is_away = False
            self._close_file()
            self._open()

    def close(self) -> None:
        with self._lock:
            try:
                self.write_waiting()
            finally:
                self._waiting.clear()
                self._close_file()

    def _open(self) -> BinaryIO:
        self._file = self._file or self._path.open("ab", buffering=0)
        return self._file

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
