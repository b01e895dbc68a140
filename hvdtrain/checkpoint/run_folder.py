"""A run's folder: what it holds, and who may write there."""

import contextlib
import json
import os
import secrets
import socket
import time
from enum import Enum
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hvdtrain.errors import UsageError
from hvdtrain.files import replace_file, to_json
from hvdtrain.text import some

VERSION = 1
IDENTITY, SUMMARY, ENVIRONMENT = "run.json", "summary.json", "environment.json"
CONFIG, LOG, METRICS, STOP = "config.yaml", "train.log", "metrics.jsonl", "stop"
EVENTS, REPORTS, PROFILE = "events.jsonl", "eval", "profile"
_OURS = (SUMMARY, ENVIRONMENT, CONFIG, METRICS, EVENTS, "checkpoints")


class Interruption(str, Enum):
    """The `reason` in the summary of a run that was paused from outside."""

    SIGNAL = "a signal"
    STOP_COMMAND = "hvdtrain stop"
    TIME_LIMIT = "train.max_minutes"


def new_run_dir() -> str:
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._lock = FileLock(self.path / ".lock", thread_local=False)
        self._made: list[Path] = []

    def __str__(self) -> str:
        return f"{socket.gethostname()}:{self.path}"

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        folder = cls(path)
        if folder.run_id is None:
            raise UsageError(f"{folder} is not a run folder: it has no {IDENTITY}. Check the path.")
        return folder

    @property
    def run_id(self) -> str | None:
        identity = self.read(IDENTITY)
        if identity.get("format", VERSION) > VERSION:
            raise UsageError(f"{self} was written by a newer hvdtrain. Upgrade hvdtrain.")
        return identity.get("id")

    def read(self, name: str) -> dict[str, Any]:
        """Return a JSON file's content, or nothing if it is absent or cut short."""
        try:
            content = json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        except OSError as error:
            raise UsageError(f"{self} cannot be read: {error}. Check its permissions.") from error
        return content if isinstance(content, dict) else {}

    def write(self, name: str, content: dict[str, Any]) -> None:
        replace_file(self.path / name, to_json(content, indent=2))

    def note_event(self, event: str, step: int, **facts: Any) -> None:
        """Add to the run's history, which a resume does not cut back as it does the metrics."""
        line = to_json({"event": event, "step": step, "time": round(time.time(), 3), **facts})
        with (self.path / EVENTS).open("a", encoding="utf-8") as file:
            file.write(line)

    def claim(self) -> None:
        """Take the folder for this job. The lock dies with the process."""
        clash = [name for name in _OURS if os.path.exists(self.path / name)]
        if clash and self.run_id is None:
            raise UsageError(
                f"run.dir {self} is not a run (it has no {IDENTITY}), but holds {some(clash)}, "
                "which a run would overwrite. Choose another run.dir."
            )
        try:
            self._made = [p for p in (self.path, *self.path.parents) if not p.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=1)
            replace_file(self.path / ".probe", "writable")
            for stale in (".probe", STOP):
                (self.path / stale).unlink(missing_ok=True)
        except Timeout:
            self._made, job = [], self.read(ENVIRONMENT)
            holder = f" (process {job['pid']} on {job['host']})" if "pid" in job else ""
            raise UsageError(
                f"{self} is in use by a live job{holder}. "
                f"Choose another run.dir, or pause that job: hvdtrain stop {self.path}"
            ) from None
        except OSError as error:
            raise UsageError(
                f"The run folder {self} cannot be written: {error.strerror}. "
                "Set run.dir to a writable place on that host."
            ) from error

    def mark_as_run(self) -> str:
        if self.run_id is None:
            self.write(IDENTITY, {"format": VERSION, "id": secrets.token_hex(8)})
        return str(self.run_id)

    def note_failure(self, report: str, facts: dict[str, Any]) -> None:
        """Record a failure from outside the job's rank 0, unless that has recorded its own."""
        if (summary := self.read(SUMMARY)).get("status") == "running":
            self.write(SUMMARY, {**summary, "status": "failed", "error": facts})
            self.note_event("failed", summary.get("step", 0), reason=report.partition("\n")[0])
            with (self.path / LOG).open("a", encoding="utf-8") as file:
                file.write(f"Error: {report}\n")

    def is_live(self) -> bool:
        if not os.path.exists(self._lock.lock_file):
            return False
        try:
            with FileLock(self._lock.lock_file, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:
            return self.read(SUMMARY).get("status") == "running"

    def release(self) -> None:
        """Unlock the folder, and remove it if this job made it and never began."""
        self._lock.release()
        if self._made and self.run_id is None:
            with contextlib.suppress(OSError):
                Path(self._lock.lock_file).unlink(missing_ok=True)
                self.path.rmdir()
