"""What every place that holds a run offers, and the one that is a run folder."""

import contextlib
import json
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Protocol

from hvdtrain.checkpoint import run_folder as names
from hvdtrain.checkpoint.directory import LATER, CheckpointDirectory
from hvdtrain.checkpoint.lineage import Holdings, Identity, forks_before
from hvdtrain.checkpoint.manifest import FILES, MANIFEST, Files, Manifest, digest, verify
from hvdtrain.checkpoint.run_folder import SUMMARY, RunFolder
from hvdtrain.config.schema import CheckpointConfig
from hvdtrain.files import link_or_copy, replace_file, sync, to_json

_RECORD_FILES = (
    names.CONFIG,
    names.ENVIRONMENT,
    names.EVENTS,
    names.METRICS,
    names.MEDIA,
    names.LOG,
)
_RECORD_FOLDERS = (names.TENSORBOARD, names.REPORTS)
# Not all of that folder, since run.dir may be one in which the user has a jobs/ of their own.
_JOB_RECORD = re.compile(rf"{names.JOBS}/job-\d+/[^./][^/]*")
_EARLIER_METRICS = names.EARLIER_METRICS.format("*")


class PlaceError(Exception):
    """A place has failed. It is `lasting` if waiting will not mend it."""

    def __init__(self, reason: str, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


class Place(Protocol):
    """Records are the run folder's own files, other than its identity and its checkpoints."""

    name: str

    def look(self) -> Holdings: ...

    def begin(self, identity: Identity) -> None:
        """Take the place for a job. Nothing is written there before this."""

    def add(self, manifest: Manifest, files: Files) -> None:
        """Keep a checkpoint. The files that are left out are those of another that is there."""

    def add_records(self, files: Files) -> None: ...

    def prune(self, rules: CheckpointConfig, good_until: int, keep: list[int]) -> None: ...

    def fetch(self, manifest: Manifest, into: Path) -> Files:
        """Return a checkpoint's files, unchecked. Those that must travel are put in `into`."""

    def fetch_records(self, into: Path) -> Files: ...


def is_record(name: str) -> bool:
    if "/" in name:
        below = re.fullmatch(r"([^/]+)(/[^./][^/]*)+", name)
        return bool((below and below[1] in _RECORD_FOLDERS) or _JOB_RECORD.fullmatch(name))
    return name in (*_RECORD_FILES, SUMMARY) or fnmatch(name, _EARLIER_METRICS)


def records_in(folder: Path) -> Files:
    """The summary comes last, and so marks a whole set."""
    below = [file for name in _RECORD_FOLDERS for file in sorted((folder / name).rglob("*"))]
    paths = [
        *below,
        *sorted(folder.glob(f"{names.JOBS}/job-*/*")),
        *folder.glob(_EARLIER_METRICS),
        *(folder / name for name in (*_RECORD_FILES, SUMMARY)),
    ]
    found = {str(path.relative_to(folder)): path for path in paths if path.is_file()}
    return {name: path for name, path in found.items() if is_record(name)}


def twin_of(manifest: Manifest, name: str, held: list[Manifest]) -> Manifest | None:
    """Return a checkpoint among `held` that has the same content in the file `name`."""
    return next((m for m in held if m["sha256"][name] == manifest["sha256"][name]), None)


class FolderPlace:
    """A run folder on this host. It takes over the files that it is given."""

    def __init__(self, folder: RunFolder) -> None:
        self.name, self._folder = str(folder), folder

    @property
    def store(self) -> CheckpointDirectory:
        return CheckpointDirectory(self._folder.path, self._folder.run_id or "")

    def look(self) -> Holdings:
        identity = self._folder.identity
        return Holdings(identity, list(self.store.own().values()) if identity.id else [])

    def begin(self, identity: Identity) -> None:
        self._folder.claim()
        self._folder.mark_as_run(identity)
        self.store.settle_swaps()
        self.set_abandoned_aside()

    def set_abandoned_aside(self) -> list[int]:
        store, forks = self.store, self._folder.identity.forks
        steps = [step for step, manifest in store.own().items() if forks_before(manifest, forks)]
        for step in steps:
            store.set_aside(step, LATER)
        return steps

    def add(self, manifest: Manifest, files: Files) -> None:
        store = self.store
        with store.staging() as folder:
            self.assemble(manifest, files, folder)
            store.install(folder, manifest["step"])

    def assemble(self, manifest: Manifest, files: Files, folder: Path) -> None:
        """Make a checked and synced checkpoint in an empty folder."""
        store = self.store
        for name in FILES:
            if name in files:
                shutil.move(files[name], folder / name)
            elif twin := twin_of(manifest, name, list(store.own().values())):
                link_or_copy(store.path(twin["step"]) / name, folder / name)
        verify(manifest, {name: folder / name for name in FILES})
        (folder / MANIFEST).write_text(to_json(manifest, indent=2))
        for name in (*FILES, MANIFEST, "."):
            sync(folder / name)

    def add_records(self, files: Files) -> None:
        for name, file in files.items():
            (target := self._folder.path / name).parent.mkdir(parents=True, exist_ok=True)
            if name == SUMMARY:
                # It tells of this folder, which may lack the newest checkpoint.
                with contextlib.suppress(ValueError, TypeError):
                    newest = max(self.store.steps(), default=None)
                    summary = {**json.loads(file.read_bytes()), "checkpoint": newest}
                    replace_file(target, to_json(summary, indent=2))
            else:
                shutil.move(file, target)

    def prune(self, rules: CheckpointConfig, good_until: int, keep: list[int]) -> None:
        self.store.prune(rules, good_until, keep)

    def fetch(self, manifest: Manifest, into: Path) -> Files:
        store, step = self.store, manifest["step"]
        if digest(store.own().get(step, {})) != digest(manifest):
            raise PlaceError(f"the checkpoint of step {step} is no longer there")
        return {name: store.path(step) / name for name in FILES}

    def fetch_records(self, into: Path) -> Files:
        return records_in(self._folder.path)

    def release(self) -> None:
        self._folder.release()
