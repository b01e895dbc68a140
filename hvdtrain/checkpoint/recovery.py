"""On rank 0: choose the checkpoint that a job starts from, wherever it is, and read it."""

import contextlib
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint import lineage
from hvdtrain.checkpoint.backup.backups import Backup
from hvdtrain.checkpoint.backup.place import FolderPlace, PlaceError, twin_of
from hvdtrain.checkpoint.directory import LATER
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.lineage import Identity, current, forks_before, recency
from hvdtrain.checkpoint.manifest import (
    MANIFEST,
    WEIGHTS,
    DamagedError,
    Manifest,
    read_manifest,
)
from hvdtrain.checkpoint.retention import best_of
from hvdtrain.checkpoint.run_folder import EARLIER_METRICS, METRICS, SUMMARY, RunFolder
from hvdtrain.errors import MAY_PASS, JobError, UsageError
from hvdtrain.files import replace_file, to_json, write_remedy
from hvdtrain.launch.failure_notice import MUST_RESUME
from hvdtrain.text import some

log = logging.getLogger(__name__)

# A checkpoint, and the backup that has it; None stands for the run folder.
Source = tuple[Manifest, Backup | None]
Damage = tuple[int, Backup | None, DamagedError]


class Recovery:
    """`read` fetches, and sets damage aside. The run's line changes only in `commit`."""

    def __init__(self, folder: RunFolder, backups: list[Backup]) -> None:
        self._folder, self._own, self._backups = folder, FolderPlace(folder), backups
        self._own.store.settle_swaps()
        held = [(self._own.look(), None), *((b.holdings, b) for b in backups if b.holdings)]
        places = [holdings for holdings, _ in held]
        self.run_id = next(filter(None, (place.identity.id for place in places)), None)
        self._forks, self._job = lineage.all_forks(places), lineage.next_job(places)
        sources: list[Source] = [(m, backup) for place, backup in held for m in place.manifests]
        self._all = _latest_first(sources)
        self._current = [each for each in self._all if not forks_before(each[0], self._forks)]
        self._went_back = False
        self._revived: Path | None = None

    def read(self, go_back_to: int | None, mark: str | None) -> Snapshot | None:
        """`mark` stands for going back with today's settings, which is not done twice in a row."""
        self._require_whole_view()
        latest = self._current[0][0] if self._current else {}
        if go_back_to is not None and latest.get("went_back") != mark:
            self._went_back = True
            self._fetch_records()
            return self._go_back(go_back_to) if go_back_to else None
        if go_back_to is not None:
            log.warning(
                f"run.resume_from={go_back_to} is ignored: the run has gone back to step "
                f"{go_back_to:,} with these settings already, so it goes on from its newest "
                "checkpoint. To go back again, change the step or a setting that affects the "
                "result."
            )
        snapshot = self._latest_good()
        if not snapshot and (lost := self._folder.read(SUMMARY).get("checkpoint")):
            if not any(step == 0 for _, step in self._forks[-1:]):
                raise UsageError(
                    f"{self._folder} was saved at step {lost}, but {self._own.store.folder} holds "
                    "no checkpoint. Restore the checkpoints from a copy, or start afresh in "
                    "another run.dir."
                )
        elif not snapshot and self.run_id and self._backups:
            log.warning("No checkpoint of this run has survived, so it starts again from step 0.")
        return snapshot

    def commit(self, step: int) -> Identity:
        """Make the folder that of a job which starts after `step`."""
        store, forks, left_by = self._own.store, self._forks, None
        later = {manifest["step"] for manifest, _ in self._current if manifest["step"] > step}
        if self._revived:
            manifest = read_manifest(self._revived)
            left_by = next((f[0] for f in forks if forks_before(manifest, [f])), None)
            forks = [*forks, [self._job, min([step, *forks_before(manifest, forks)])]]
            manifest = {**manifest, "job": self._job}
            replace_file(self._revived / MANIFEST, to_json(manifest, indent=2))
        elif self._went_back or later:
            forks = [*forks, [self._job, step]]
        run_id = self.run_id or secrets.token_hex(8)
        identity = Identity(run_id, self._job, secrets.token_hex(4), forks)
        self._folder.mark_as_run(identity)
        aside = self._own.set_abandoned_aside()
        if self._revived and self._revived != store.path(step):
            store.install(self._revived, step)
        if aside or self._went_back:
            self._set_metrics_aside(left_by)
        if aside:
            log.warning(
                f"The run goes on from step {step:,}. The checkpoints of step {some(aside)} are "
                f"set aside in {store.folder}, as step-N.{LATER}-1 and so on. They are never "
                "deleted, and run.resume_from=N returns to one."
            )
        if self._went_back and (elsewhere := sorted(later - set(aside))):
            log.warning(
                f"The later checkpoints of step {some(elsewhere)} stay on the other hosts or in "
                "the mirror."
            )
        return identity

    def _set_metrics_aside(self, left_by: int | None) -> None:
        """If the run returns to a line that the job `left_by` had left, take that line's."""
        folder = self._folder.path
        with contextlib.suppress(OSError):
            shutil.copyfile(folder / METRICS, folder / EARLIER_METRICS.format(self._job))
            if left_by:
                shutil.copyfile(folder / EARLIER_METRICS.format(left_by), folder / METRICS)

    def _require_whole_view(self) -> None:
        """Refuse to start afresh while the run may be somewhere that cannot be seen."""
        for backup in self._backups:
            if backup.problem and not self._current:
                what = "cannot be read, so a run that it may hold cannot be restored"
                raise backup.refusal(what, backup.problem)
            if backup.problem:
                log.warning(
                    f"{backup.title} cannot be read: {backup.problem}. The run goes on from what "
                    "its hosts have, and the upload is tried again."
                )
        if not self.run_id and MUST_RESUME in os.environ:
            raise JobError(
                f"The run is no longer in {self._folder}, and no copy or mirror of it is at hand, "
                f"so the job would start from step 0. A host or a disk may be missing. {MAY_PASS}"
            )

    def _latest_good(self) -> Snapshot | None:
        damaged: list[Damage] = []
        for manifest, backup in _latest_first([*self._strays(), *self._current]):
            step = manifest["step"]
            try:
                with self._at_hand(manifest, backup) as path:
                    snapshot = layout.read(path)
                    self._report(damaged, step)
                    if backup:
                        self._fetch_records()  # first: with the checkpoint here, they never are
                        self._install(path, manifest)
            except DamagedError as error:
                damaged.append((step, backup, error))
                continue
            self._fetch_best(step)
            return snapshot
        if damaged:
            store = self._own.store
            listed = "".join(
                f"\n  {store.path(step).name}{f' in {backup.place.name}' if backup else ''}: {why}"
                for step, backup, why in damaged
            )
            raise UsageError(
                f"Every checkpoint in {store.folder} is damaged:{listed}\nRestore one from a copy, "
                "or start again with run.resume_from=0."
            )
        return None

    def _strays(self) -> list[Source]:
        """Return the folder's checkpoints with no manifest of this run, ranked by their steps."""
        store, known = self._own.store, [recency(manifest) for manifest, _ in self._current]
        steps = set(store.steps()) - store.own().keys()
        jobs = {s: max((job for job, step, _ in known if step <= s), default=0) for s in steps}
        return [({"step": step, "job": job}, None) for step, job in jobs.items()]

    def _report(self, damaged: list[Damage], good: int) -> None:
        for step, backup, error in damaged:
            if backup:
                fault = f"in {backup.place.name} is damaged: {error}, so"
            else:
                aside = self._own.store.set_aside(step, "damaged")
                fault = f"is damaged: {error}. It is set aside as {aside}, and"
            log.warning(f"The checkpoint of step {step} {fault} the run goes on from step {good}.")

    @contextlib.contextmanager
    def _at_hand(self, manifest: Manifest, backup: Backup | None) -> Iterator[Path]:
        """Give a checkpoint's folder. One from a backup is checked, and lasts for the block."""
        if not backup:
            yield self._own.store.path(manifest["step"])
            return
        log.info(f"Restoring step {manifest['step']:,} of the run from {backup.place.name}.")
        with self._fetching(backup) as scratch, self._own.store.staging() as staged:
            self._own.assemble(manifest, backup.place.fetch(manifest, scratch), staged)
            yield staged

    def _install(self, staged: Path, manifest: Manifest) -> None:
        """Other weights of the same step are kept."""
        store, step = self._own.store, manifest["step"]
        if (held := store.own().get(step)) and not twin_of(manifest, WEIGHTS, [held]):
            store.set_aside(step, LATER)
        store.install(staged, step)

    def _fetch_records(self) -> None:
        """Take the records of the place that has the latest checkpoint, unless this folder has."""
        if self._current and (backup := self._current[0][1]):
            with self._fetching(backup) as scratch:
                self._own.add_records(backup.place.fetch_records(scratch))

    def _fetch_best(self, newest: int) -> None:
        """The other older checkpoints stay where they are, until a job goes back to one."""
        known = current((m for m, _ in self._current if m["step"] <= newest), self._forks)
        if (best := best_of(known)) is None or best in self._own.store.steps():
            return
        for manifest, backup in self._current:
            if backup and manifest == known[best]:
                with contextlib.suppress(DamagedError), self._at_hand(manifest, backup) as path:
                    return self._install(path, manifest)

    def _go_back(self, step: int) -> Snapshot:
        store, fault = self._own.store, None
        for path, is_current in self._versions(step):
            try:
                snapshot = layout.read(path)
            except DamagedError as error:
                fault = error
                continue
            self._revived = None if is_current else path
            if is_current and (other := store.left_behind().get(step)):
                log.warning(
                    f"The run has two checkpoints of step {step:,}. It resumes from the current "
                    f"one, not from {other}, which was set aside earlier."
                )
            self._fetch_best(step)
            return snapshot
        if fault:
            problem = f"that checkpoint is damaged: {fault}"
        else:
            problem = f"the run in {self._folder} has no checkpoint of that step"
        steps = sorted({manifest["step"] for manifest, _ in self._all} | set(store.left_behind()))
        choice = (
            f"Choose from {some(steps[::-1], 20)}."
            if steps
            else ("Set run.dir to the folder of a run that has checkpoints.")
        )
        raise UsageError(f"run.resume_from={step}, but {problem}. {choice}")

    def _versions(self, step: int) -> Iterator[tuple[Path, bool]]:
        """Yield local folders of that step, and whether each is on the run's present line."""
        store, sources = self._own.store, [each for each in self._all if each[0]["step"] == step]
        for manifest, backup in (each for each in sources if each in self._current):
            with contextlib.suppress(DamagedError):
                with self._at_hand(manifest, backup) as path:
                    if backup:
                        self._install(path, manifest)
                yield store.path(step), True
        if step in store.left_behind():
            yield store.left_behind()[step], False
        for manifest, backup in (each for each in sources if each not in self._current):
            with contextlib.suppress(DamagedError):
                with self._at_hand(manifest, backup) as path:
                    path = store.set_aside(step, LATER, path) if backup else path
                yield path, False

    @contextlib.contextmanager
    def _fetching(self, backup: Backup) -> Iterator[Path]:
        scratch = self._folder.path / ".incoming"
        try:
            if not self._folder.run_id:
                self._folder.mark_as_run(Identity(self.run_id, self._job - 1, "", self._forks))
            yield scratch
        except PlaceError as error:
            raise backup.refusal("cannot be restored from", error) from error
        except OSError as error:
            problem = f"The run cannot be restored into {self._folder}: {error.strerror}."
            raise JobError(f"{problem} {write_remedy(error)}") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _latest_first(sources: list[Source]) -> list[Source]:
    """Of equals, the nearest comes first."""
    return sorted(sources, key=lambda source: recency(source[0]), reverse=True)
