"""List and fetch files at fsspec URLs, and outlast an outage of their server."""

import errno
import glob
import logging
import posixpath
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hvdtrain.activity import activity
from hvdtrain.config.urls import USUAL_PLACES, url_problem, without_secrets
from hvdtrain.errors import MAY_PASS, FetchError, UsageError
from hvdtrain.storage import file_system

log = logging.getLogger(__name__)

T = TypeVar("T")
# How long a server may be away, and the longest wait between two tries.
PATIENCE_SECONDS, _LONGEST_WAIT = 120, 4
# What the file systems call the value that changes with a file's content.
_VERSIONS = ("ETag", "etag", "md5Hash", "blob_id", "mtime")


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int
    version: str

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    def read(self, start: int, count: int) -> bytes:
        if not (count := min(count, self.size - start)):
            return b""
        # By keyword, since s3fs takes a version first.
        part = {"start": start, "end": start + count}
        return _retried(self.url, lambda system, path: system.cat_file(path, **part))[:count]

    def download(self, target: Path) -> None:
        from fsspec.callbacks import Callback

        def fetch(system: Any, path: str) -> None:
            progress = Callback(hooks={"progress": lambda *_, **__: note_progress()})
            system.get_file(path, str(target), callback=progress)
            now = _described(self.url, system.info(path))
            if now.size != self.size or (self.version and now.version not in ("", self.version)):
                raise FetchError(
                    f"{self} has changed since the job began. Put the old one back.", 2
                )
            if target.stat().st_size != self.size:
                raise ConnectionError("it arrived cut short")

        _retried(self.url, fetch)


def note_progress() -> None:
    """A long fetch is no hang. But one in the background must not hide a hang of the rank."""
    if threading.current_thread() is threading.main_thread():
        activity.progress_count += 1


def list_remote(url: str) -> tuple[list[RemoteFile], bool]:
    """Return a file, or the files of a folder or glob in order; and whether it is one file."""
    if problem := url_problem("A dataset's path", url):
        raise UsageError(problem)

    def listed(system: Any, path: str) -> tuple[list[RemoteFile], bool]:
        if glob.has_magic(path):
            entries = list(system.glob(path, detail=True).values())
        elif (entry := system.info(path))["type"] == "file":
            return [_described(url, entry)], True
        else:
            entries = system.ls(path, detail=True)
        if any(each["type"] == "directory" for each in entries):
            log.warning(f"The folders in {url} are not searched. To read them, add /*/* to it.")
        files = sorted((e for e in entries if e["type"] == "file"), key=lambda e: e["name"])
        # An HTTP server's index page gives no sizes.
        files = [system.info(e["name"]) if e.get("size") is None else e for e in files]
        return [_described(system.unstrip_protocol(e["name"]), e) for e in files], False

    return _retried(url, listed, patience=PATIENCE_SECONDS / 4)


def _described(url: str, entry: dict[str, Any]) -> RemoteFile:
    if entry.get("size") is None:
        raise FetchError(f"The server of {url} does not give its size. Download the file.", 2)
    version = next((entry[key] for key in _VERSIONS if entry.get(key)), "")
    return RemoteFile(url, int(entry["size"]), str(version).strip('"'))


def _retried(url: str, call: Callable[[Any, str], T], patience: float | None = None) -> T:
    try:
        system, path = file_system(url)
    except UsageError as error:
        raise FetchError(f"{url} cannot be read: {error}", 2) from error
    patience = PATIENCE_SECONDS if patience is None else patience
    first_failure, wait = None, 0.25
    while True:
        try:
            return call(system, path)
        except FetchError:
            raise
        except Exception as error:
            cause = without_secrets(f"{type(error).__name__}: {error}")
            if remedy := _remedy(error):
                raise FetchError(f"{url} cannot be fetched ({cause}). {remedy}", 2) from error
            if first_failure is None:
                first_failure = time.monotonic()
                log.warning(f"{url} cannot be fetched ({cause}). Trying for {patience:g} s.")
            if time.monotonic() - first_failure > patience:
                problem = f"{url} could not be fetched for {patience:g} s ({cause})."
                raise FetchError(f"{problem} {MAY_PASS}") from error
        time.sleep(wait := min(2 * wait, _LONGEST_WAIT))
        note_progress()


def _remedy(error: Exception) -> str | None:
    """Return None if another try may succeed."""
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return f"It needs credentials. {USUAL_PLACES}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Lower loader.cache_gb, or set HVDTRAIN_CACHE to a larger disk."
    # Over HTTP, fsspec reports any failure as a missing file, and gives the real one as its cause.
    cause = error.__cause__
    is_outage = isinstance(cause, OSError) or getattr(cause, "status", 0) >= 500
    return "Check the URL." if isinstance(error, FileNotFoundError) and not is_outage else None
