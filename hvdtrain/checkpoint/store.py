"""A run's checkpoints: adding one atomically, pruning, and finding the one to resume from."""

import contextlib
import itertools
import logging
import re
import shutil
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint.format import DamagedError, Snapshot
from hvdtrain.checkpoint.retention import ranked, to_keep
from hvdtrain.config.schema import CheckpointConfig
from hvdtrain.errors import UsageError
from hvdtrain.files import sync

log = logging.getLogger(__name__)

# The manifest takes this name first when a checkpoint is deleted, so half of one is never damage.
_PRUNED = ".pruned"


class Store:
    def __init__(self, run_folder: Path, run_id: str = "") -> None:
        self.folder, self._run_id = run_folder / "checkpoints", run_id

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, good or not, oldest first."""
        return [
            step
            for step in self._folders()
            if not (self.path(step) / _PRUNED).exists()
            and any((self.path(step) / name).exists() for name in (*layout.FILES, layout.MANIFEST))
        ]

    def manifests(self) -> dict[int, dict[str, Any]]:
        found = {}
        for step in self.steps():
            with contextlib.suppress(DamagedError):
                found[step] = layout.read_manifest(self.path(step))
        return found

    def best(self) -> int | None:
        return next(iter(ranked(*_scores(self.manifests()))), None)

    def add(self, step: int, snapshot: Snapshot, facts: dict[str, Any]) -> None:
        """Write a checkpoint. It appears whole or not at all."""
        staging = self.folder / f".{self._run_id}.tmp"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir(parents=True)
            layout.write(staging, snapshot, {"run": self._run_id, "step": step, **facts})
            if self.path(step).exists():
                self._set_aside(step, "replaced")
            staging.rename(self.path(step))
            sync(self.folder)
            sync(self.folder.parent)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def prune(self, rules: CheckpointConfig) -> None:
        """Delete this run's checkpoints that no rule keeps, and no file that it did not write."""
        own = {
            step: manifest
            for step, manifest in self.manifests().items()
            if manifest.get("run") == self._run_id and manifest["step"] == step
        }
        scores, mode = _scores(own)
        for step in own.keys() - to_keep(scores, rules, mode):
            (self.path(step) / layout.MANIFEST).rename(self.path(step) / _PRUNED)
        for path in map(self.path, self._folders()):
            if (path / _PRUNED).exists():
                for name in (*layout.FILES, _PRUNED):
                    (path / name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    path.rmdir()

    def newest_good(self) -> Snapshot | None:
        """Return the checkpoint to resume from, or None if none was ever written."""
        damaged: dict[int, DamagedError] = {}
        for step in reversed(self.steps()):
            try:
                snapshot = layout.read(self.path(step))
            except DamagedError as error:
                damaged[step] = error
                continue
            for newer, reason in damaged.items():
                aside = self._set_aside(newer, "damaged")
                log.warning(
                    f"The checkpoint of step {newer} is damaged: {reason}. It is set aside as "
                    f"{aside}, and the run goes on from step {step}."
                )
            return snapshot
        if damaged:
            reasons = "".join(f"\n  {self.path(s).name}: {error}" for s, error in damaged.items())
            raise UsageError(
                f"No checkpoint in {self.folder} is good:{reasons}\n"
                "Restore one from a copy, or start afresh in another run.dir."
            )
        return None

    def _folders(self) -> list[int]:
        names = (path.name for path in self.folder.glob("step-*") if path.is_dir())
        steps = {int(name[5:]): name for name in names if re.fullmatch(r"step-\d{8,}", name)}
        return sorted(step for step, name in steps.items() if name == self.path(step).name)

    def _set_aside(self, step: int, label: str) -> Path:
        names = (self.path(step).with_suffix(f".{label}-{n}") for n in itertools.count(1))
        return self.path(step).rename(next(name for name in names if not name.exists()))


def _scores(manifests: dict[int, dict[str, Any]]) -> tuple[dict[int, float | None], str]:
    """Return the scores that can be compared with the newest checkpoint's, and their mode."""
    newest = manifests[max(manifests)] if manifests else {}
    scores = {
        step: manifest.get("score") if manifest.get("metric") == newest.get("metric") else None
        for step, manifest in manifests.items()
    }
    return scores, newest.get("mode", "min")
