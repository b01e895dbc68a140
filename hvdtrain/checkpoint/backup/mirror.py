"""A run at an fsspec URL.

    mirror.json                                    the format's number
    jobs/job-3-TOKEN/run.json                      a job's claim, and beside it the run's records
    checkpoints/step-00000100.job-3.DIGEST/        a checkpoint, whole once it has its manifest

No two jobs write under one name, and a job deletes only under its own number or a lower one. So a
job that was cut off cannot harm its successor's files, on storage with no locks or atomic renames.

A write that is cut off may leave an empty file: SeaweedFS stores one if the connection closes
before the body. So an empty file counts as missing, and the records have spares.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import run_folder
from hvdtrain.checkpoint.backup.place import PlaceError, is_record, twin_of
from hvdtrain.checkpoint.backup.reading import MARKER
from hvdtrain.checkpoint.backup.storage import Storage
from hvdtrain.checkpoint.lineage import Holdings, Identity, current, forks_before
from hvdtrain.checkpoint.manifest import (
    FILES,
    MANIFEST,
    DamagedError,
    Files,
    Manifest,
    digest,
    parse_manifest,
    verify,
)
from hvdtrain.checkpoint.retention import retained
from hvdtrain.checkpoint.run_folder import IDENTITY, SUMMARY, parse_identity
from hvdtrain.config.schema import CheckpointConfig
from hvdtrain.errors import UsageError
from hvdtrain.files import to_json

VERSION = 1
_SPARE = ".spare"
_FOLDERS = {
    "jobs": re.compile(r"(jobs/job-(\d+)-\w+)/(.+)"),
    "checkpoints": re.compile(r"(checkpoints/step-\d+\.job-(\d+)\.\w+)/(.+)"),
}


@dataclass
class _Folder:
    path: str
    job: int
    files: list[str] = field(default_factory=list)


class Mirror:
    def __init__(self, url: str, on_progress: Callable[[], None] = lambda: None) -> None:
        self.name, self._storage = url, Storage(url, on_progress)
        self._on_progress = on_progress
        self._manifests: dict[str, Manifest] = {}  # by folder; they never change
        self._job, self._is_checked = Identity(), False

    def look(self) -> Holdings:
        identity = self._latest_job()
        if not self._is_checked:
            self._check_format(has_jobs=bool(identity.id))
        return Holdings(identity, list(self._whole(self._list("checkpoints")).values()))

    def begin(self, identity: Identity) -> None:
        self._job = identity
        self._storage.write(MARKER, to_json({"format": VERSION}).encode())
        claim = to_json({"format": run_folder.VERSION, **asdict(identity)}, indent=2)
        self._storage.write(f"{self._own_records}/{IDENTITY}", claim.encode())
        self._require_latest()
        self._delete_partial(self._list("checkpoints"))
        for top, pattern in _FOLDERS.items():

            def is_stale(name: str, pattern: re.Pattern[str] = pattern) -> bool:
                return bool((found := pattern.fullmatch(name)) and int(found[2]) <= identity.job)

            # It needs rights of its own, and a lifecycle rule can do the same.
            with contextlib.suppress(OSError):
                self._storage.abort_uploads(top, is_stale)

    def add(self, manifest: Manifest, files: Files) -> None:
        folder = f"checkpoints/step-{manifest['step']:08d}.job-{self._job.job}.{digest(manifest)}"
        folders = self._list("checkpoints")
        self._delete_partial(folders)  # first, in case the storage is full
        # A copy within the storage is not checked, so it is never of an earlier job's file.
        held = self._whole([each for each in folders if each.job == self._job.job])
        if manifest.get("job") != self._job.job and files.keys() == set(FILES):
            verify(manifest, files, self._on_progress)  # it has lain on the disk for a while
        for name in FILES:
            if name in files:
                self._storage.upload(files[name], f"{folder}/{name}")
                continue
            twin = twin_of(manifest, name, list(held.values()))
            self._storage.copy(f"{self._folder_of(twin, held)}/{name}", f"{folder}/{name}")
        self._require_latest()
        self._storage.write(f"{folder}/{MANIFEST}", to_json(manifest, indent=2).encode())

    def add_records(self, files: Files) -> None:
        own = self._own_records
        for name, file in files.items():
            self._storage.upload(file, f"{own}/{name}")
            if not self._storage.is_disk:
                self._storage.copy(f"{own}/{name}", f"{own}/{_SPARE}/{name}")
        folders = self._list("jobs")
        if any(each.path == own and SUMMARY in each.files for each in folders):
            for folder in folders:
                if folder.job < self._job.job:
                    self._delete(folder, first=SUMMARY)

    def prune(self, rules: CheckpointConfig, good_until: int, keep: list[int]) -> None:
        self._require_latest()
        folders, forks = self._list("checkpoints"), self._job.forks
        whole, newest = self._whole(folders), max(keep, default=0)
        # What is abandoned stays, as it does in the run folder; so does what is ahead of this job.
        ours = {
            p: m for p, m in whole.items() if m["step"] <= newest and not forks_before(m, forks)
        }
        by_step = current(ours.values(), forks)
        steps = retained(by_step, rules, good_until) | set(keep)
        for folder in folders:
            if (manifest := ours.get(folder.path)) and folder.job <= self._job.job:
                step = manifest["step"]
                if step not in steps or by_step[step] is not manifest:
                    self._delete(folder, first=MANIFEST)

    def fetch(self, manifest: Manifest, into: Path) -> Files:
        folder = self._folder_of(manifest, self._whole(self._list("checkpoints")))
        return self._download(folder, list(FILES), into)

    def fetch_records(self, into: Path) -> Files:
        if not (folder := self._latest_records()):
            return {}
        names = sorted(filter(is_record, folder.files), key=lambda name: name == SUMMARY)
        files = self._download(folder.path, names, into)
        empty = [name for name, file in files.items() if not file.stat().st_size]
        spared = [name for name in empty if f"{_SPARE}/{name}" in folder.files]
        return files | self._download(f"{folder.path}/{_SPARE}", spared, into)

    def summary(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError):
            if folder := self._latest_records():
                content = self._storage.read(f"{folder.path}/{SUMMARY}")
                return json.loads(
                    content or self._storage.read(f"{folder.path}/{_SPARE}/{SUMMARY}")
                )
        return {}

    @property
    def _own_records(self) -> str:
        return f"jobs/job-{self._job.job}-{self._job.token}"

    def _check_format(self, has_jobs: bool) -> None:
        if self._storage.exists(IDENTITY):
            raise UsageError("it is a run folder, and a mirror needs a folder of its own")
        with contextlib.suppress(FileNotFoundError):
            marker = self._storage.read(MARKER) if has_jobs else b""
            if marker and json.loads(marker)["format"] > VERSION:
                raise UsageError("it was written by a newer hvdtrain, so upgrade this one")
        self._is_checked = True

    def _latest_job(self) -> Identity:
        claims = [each for each in self._list("jobs")[::-1] if IDENTITY in each.files]
        for _, folders in itertools.groupby(claims, key=lambda claim: claim.job):
            paths = [f"{folder.path}/{IDENTITY}" for folder in folders]
            made = [(text, path) for path in paths if (text := self._storage.read(path))]
            if found := [parse_identity(json.loads(text), path) for text, path in made]:
                # Where two jobs have taken one number, neither has the mirror.
                return replace(found[0], token="") if len(found) > 1 else found[0]
        return Identity()

    def _latest_records(self) -> _Folder | None:
        for folder in self._list("jobs")[::-1]:
            if f"{_SPARE}/{SUMMARY}" in folder.files or self._has_content(folder, SUMMARY):
                return folder
        return None

    def _has_content(self, folder: _Folder, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return name in folder.files and bool(self._storage.read(f"{folder.path}/{name}"))
        return False

    def _require_latest(self) -> None:
        if self._latest_job().succeeds(self._job):
            raise PlaceError("another job has taken it over", lasting=True)

    def _list(self, top: str) -> list[_Folder]:
        """Return the folders that hvdtrain has made, by rising job number."""
        folders: dict[str, _Folder] = {}
        for found in filter(None, map(_FOLDERS[top].fullmatch, self._storage.find(top))):
            folders.setdefault(found[1], _Folder(found[1], int(found[2]))).files.append(found[3])
        return sorted(folders.values(), key=lambda folder: (folder.job, folder.path))

    def _whole(self, folders: list[_Folder]) -> dict[str, Manifest]:
        paths = [folder.path for folder in folders if {*FILES, MANIFEST} <= set(folder.files)]
        for path in set(paths) - self._manifests.keys():
            with contextlib.suppress(FileNotFoundError, DamagedError):
                content = self._storage.read(f"{path}/{MANIFEST}")
                self._manifests[path] = parse_manifest(content, path)
        return {path: self._manifests[path] for path in paths if path in self._manifests}

    def _folder_of(self, manifest: Manifest | None, whole: dict[str, Manifest]) -> str:
        if path := next((path for path, held in whole.items() if held == manifest), None):
            return path
        raise PlaceError("the checkpoint has been pruned meanwhile")

    def _download(self, folder: str, names: list[str], into: Path) -> Files:
        try:
            for name in names:
                self._storage.download(f"{folder}/{name}", into / name)
        except FileNotFoundError as error:
            raise PlaceError(f"{folder} has been pruned meanwhile") from error
        return {name: into / name for name in names}

    def _delete_partial(self, folders: list[_Folder]) -> None:
        for folder in folders:
            is_known = MANIFEST in folder.files and folder.path in self._manifests
            if folder.job <= self._job.job and not (
                is_known or self._has_content(folder, MANIFEST)
            ):
                self._delete(folder, first=MANIFEST)

    def _delete(self, folder: _Folder, first: str) -> None:
        """The file that marks the folder as whole goes first."""
        names = sorted(folder.files, key=lambda name: name not in (first, f"{_SPARE}/{first}"))
        self._storage.delete([f"{folder.path}/{name}" for name in names])
