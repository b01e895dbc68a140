"""A run's folder: what it holds, and who may write there."""

import contextlib
import json
import os
import secrets
import socket
import time
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hvdtrain.checkpoint.appender import Appender
from hvdtrain.checkpoint.lineage import Identity
from hvdtrain.errors import UsageError, file_error
from hvdtrain.files import replace_file, to_json, write_remedy
from hvdtrain.launch import failure_notice
from hvdtrain.text import some

VERSION = 1
IDENTITY, SUMMARY, ENVIRONMENT = "run.json", "summary.json", "environment.json"
CONFIG, LOG, METRICS, STOP = "config.yaml", "train.log", "metrics.jsonl", "stop"
EVENTS, REPORTS, PROFILE = "events.jsonl", "eval", "profile"
TENSORBOARD, MEDIA, JOBS = "tensorboard", "media.jsonl", "jobs"
# The metrics as they were before a job went back.
EARLIER_METRICS = "metrics.before-job-{}.jsonl"
# This file says that `hvdtrain launch` would restart a job that fails.
LAUNCHED = ".launched"
_OURS = (SUMMARY, ENVIRONMENT, CONFIG, METRICS, MEDIA, EVENTS, "checkpoints")


class Interruption(str, Enum):
    """The `reason` in the summary of a run that was paused from outside."""

    SIGNAL = "a signal"
    STOP_COMMAND = "hvdtrain stop"
    TIME_LIMIT = "train.max_minutes"


class ReplacedError(UsageError):
    """Another run is at a live job's path."""


def new_run_dir() -> str:
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._lock = FileLock(self.path / ".lock", thread_local=False)
        # Not kept open, since a failure may be noted after the folder is released.
        self._events = Appender(self.path / EVENTS, keep_open=False)
        self._made: list[Path] = []
        self._descriptor: int | None = None

    def __str__(self) -> str:
        return f"{socket.gethostname()}:{self.path}"

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        folder = cls(path)
        if folder.run_id is None:
            raise UsageError(
                f"{folder} is not a run folder: it has no {IDENTITY}. Check the path. If the job "
                "ran on other hosts, its last 'Run folder:' line says which of them has the run."
            )
        return folder

    @property
    def run_id(self) -> str | None:
        return self.identity.id

    @property
    def identity(self) -> Identity:
        if not (content := self.read(IDENTITY)) and not os.path.lexists(self.path / IDENTITY):
            return Identity()
        return parse_identity(content or self.read(IDENTITY), f"{self}/{IDENTITY}")

    def read(self, name: str) -> dict[str, Any]:
        """Return a JSON file's content, or nothing if it is absent or cut short."""
        try:
            content = json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        except OSError as error:
            problem = f"{self} cannot be read: {error}."
            raise file_error(problem, "Check its permissions.", error) from error
        return content if isinstance(content, dict) else {}

    def write(self, name: str, content: dict[str, Any]) -> None:
        replace_file(self.path / name, to_json(content, indent=2))

    def note_event(self, event: str, step: int, **facts: Any) -> None:
        """Add to the run's history, which a resume does not cut back as it does the metrics."""
        line = to_json({"event": event, "step": step, "time": round(time.time(), 3), **facts})
        self._events.append(line.encode())

    def claim(self) -> None:
        """Take the folder for this job. The lock dies with the process."""
        clash = [name for name in _OURS if os.path.exists(self.path / name)]
        if self.run_id is None and clash:
            raise UsageError(
                f"run.dir {self} is not a run (it has no {IDENTITY}), but holds {some(clash)}, "
                "which a run would overwrite. Choose another run.dir."
            )
        try:
            self._made = [p for p in (self.path, *self.path.parents) if not p.exists()]
            self._take()
        except Timeout:
            self._made, job = [], self.read(ENVIRONMENT)
            holder = f" (process {job['pid']} on {job['host']})" if "pid" in job else ""
            raise UsageError(
                f"{self} is in use by a live job{holder}. "
                f"Choose another run.dir, or pause that job: hvdtrain stop {self.path}"
            ) from None
        except OSError as error:
            problem = f"The run folder {self} cannot be written: {error.strerror}."
            remedy = f"{write_remedy(error)} Or set run.dir to a writable place on that host."
            raise file_error(problem, remedy, error) from error

    def _take(self) -> None:
        self._unlock()
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock.acquire(timeout=1)
        self._descriptor = os.open(self.path, os.O_RDONLY)
        replace_file(self.path / LAUNCHED, "Written first, to see that the folder can be.")
        # Under launch, a stop may have come since the last attempt; launch clears older ones.
        for stale in () if failure_notice.WANTED in os.environ else (LAUNCHED, STOP):
            (self.path / stale).unlink(missing_ok=True)

    def _unlock(self) -> None:
        self._lock.release()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def mark_as_run(self, identity: Identity) -> None:
        self.write(IDENTITY, {"format": VERSION, **asdict(identity)})

    def rebuild_if_gone(self, identity: Identity) -> str | None:
        """If the folder is no longer at its path, claim a new one and say what has happened."""
        if (found := self.run_id) == identity.id:
            return None
        if found:
            raise ReplacedError(
                f"{self} has been replaced by another run's folder, so this job has nowhere to "
                "save. Resume it from where its own folder is now."
            )
        fate = "deleted"
        with contextlib.suppress(OSError):
            if Path(now := os.readlink(f"/proc/self/fd/{self._descriptor}"), IDENTITY).exists():
                fate = f"moved to {now}"
        self._take()
        self.mark_as_run(identity)
        return fate

    def note_failure(self, report: str, facts: dict[str, Any]) -> None:
        """Record a failure from outside the job's rank 0, unless that has recorded its own."""
        if (summary := self.read(SUMMARY)).get("status") == "running":
            self.write(SUMMARY, {**summary, "status": "failed", "error": facts})
            self.note_event("failed", summary.get("step", 0), reason=report.partition("\n")[0])
            Appender(self.path / LOG, keep_open=False).append(f"Error: {report}\n".encode())

    def is_live(self) -> bool:
        if not os.path.exists(self._lock.lock_file):
            return False
        try:
            # Not at once, since another who asks may hold it for a moment.
            with FileLock(self._lock.lock_file).acquire(timeout=0.1, poll_interval=0.02):
                return False
        except Timeout:
            return True
        except OSError:
            return self.read(SUMMARY).get("status") == "running"

    def release(self) -> None:
        """Unlock the folder, and remove it if this job made it and never began."""
        self._unlock()
        if self._made and not os.path.lexists(self.path / IDENTITY):
            with contextlib.suppress(OSError):
                for file in (Path(self._lock.lock_file), self.path / LAUNCHED):
                    file.unlink(missing_ok=True)
                self.path.rmdir()


def parse_identity(content: Any, where: str) -> Identity:
    content = content if isinstance(content, dict) else {}
    if type(content.get("format")) is int and content["format"] > VERSION and "id" in content:
        raise UsageError(f"{where} was written by a newer hvdtrain. Upgrade hvdtrain.")
    blank = asdict(Identity(id=""))
    known = {key: content.get(key, value) for key, value in blank.items()}
    well_typed = all(type(known[key]) is type(value) for key, value in blank.items())
    if not (content.get("format") == VERSION and well_typed and str(known["id"]).isalnum()):
        raise UsageError(
            f"{where} is another program's file, or is damaged. Choose another folder, or restore "
            "the file from a copy."
        )
    return Identity(**known)
