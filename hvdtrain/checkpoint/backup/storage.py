"""Files below an fsspec URL. This holds all that differs between S3, a disk and the rest."""

import contextlib
import math
import os
import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsspec.callbacks import Callback
from fsspec.implementations.local import LocalFileSystem

from hvdtrain.files import replacing
from hvdtrain.storage import file_system

# S3 takes up to 10,000 parts. s3fs holds those in flight in memory: by default 500 MiB.
_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 2**24, 9_000, 4


class Storage:
    """Names are relative to the URL. `on_progress` is called now and then during a transfer."""

    def __init__(self, url: str, on_progress: Callable[[], None] = lambda: None) -> None:
        self._fs, root = file_system(url)
        self._root, self._on_progress = root.rstrip("/"), on_progress
        self._is_s3, self.is_disk = "s3a" in self._fs.protocol, type(self._fs) is LocalFileSystem

    def find(self, folder: str) -> list[str]:
        """Return all files below a folder. s3fs asks for every page of 1,000."""
        top = self._path(folder)
        found = _files_below(top) if self.is_disk else self._fs.find(top)
        return [folder + name[len(top) :] for name in found if not name.endswith("/")]

    def exists(self, name: str) -> bool:
        return self._fs.exists(self._path(name))

    def read(self, name: str) -> bytes:
        return self._fs.cat_file(self._path(name))

    def write(self, name: str, content: bytes) -> None:
        path = self._prepared(name)
        if not self.is_disk:
            self._fs.pipe_file(path, content)
            return
        with replacing(Path(path)) as file:
            file.write(content)

    def upload(self, source: Path, name: str) -> None:
        path = self._prepared(name)
        if self.is_disk:
            self._copy_on_disk(source, Path(path))
        else:
            options = self._parts(source.stat().st_size)
            self._fs.put_file(str(source), path, callback=self._callback(), **options)

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if self.is_disk:
            self._copy_on_disk(Path(self._path(name)), target)
        else:
            self._fs.get_file(self._path(name), str(target), callback=self._callback())

    def copy(self, source: str, name: str) -> None:
        """Copy within the storage, so that no byte crosses the link."""
        if self.is_disk:
            self.upload(Path(self._path(source)), name)
        else:
            self._fs.cp_file(self._path(source), self._prepared(name))

    def delete(self, names: list[str]) -> None:
        """Delete files in order, and then the folders that this empties."""
        for name in names:
            # One by one, since s3fs's bulk delete does not report the keys that fail.
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(self._path(name))
            self._on_progress()
        folders = {str(folder) for name in names for folder in Path(name).parents[:-2]}
        for folder in () if self._is_s3 else sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                self._fs.rmdir(self._path(folder))

    def abort_uploads(self, folder: str, is_stale: Callable[[str], bool]) -> None:
        """S3 keeps, and bills, the unlisted parts of an upload that was killed."""
        if not self._is_s3:
            return
        bucket, prefix, _ = self._fs.split_path(self._path(folder))
        call, markers = self._fs.call_s3, dict[str, str]()
        while True:
            page = call("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/", **markers)
            for upload in page.get("Uploads", []):
                if is_stale(folder + upload["Key"][len(prefix) :]):
                    ids = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                    call("abort_multipart_upload", Bucket=bucket, **ids)
            if not page.get("IsTruncated"):
                return
            names = ("KeyMarker", "UploadIdMarker")
            markers = {name: page[f"Next{name}"] for name in names if page.get(f"Next{name}")}

    def _copy_on_disk(self, source: Path, target: Path) -> None:
        """fsspec's own copy is neither synced nor atomic."""
        with source.open("rb") as content, replacing(target) as file:
            while block := content.read(_PART_BYTES):
                file.write(block)
                self._on_progress()

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _prepared(self, name: str) -> str:
        if not self._is_s3:  # where this would create a misspelt bucket
            self._fs.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
        return self._path(name)

    def _parts(self, size: int) -> dict[str, Any]:
        part = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))
        return {"chunksize": part, "max_concurrency": _PARTS_AT_ONCE} if self._is_s3 else {}

    def _callback(self) -> Callback:
        return Callback(hooks={"progress": lambda *_, **__: self._on_progress()})


def _files_below(top: str) -> list[str]:
    """fsspec would take a folder that cannot be listed for an empty one."""

    def unless_gone(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    walk = os.walk(top, onerror=unless_gone)
    return sorted(f"{folder}/{name}" for folder, _, names in walk for name in names)
