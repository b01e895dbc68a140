"""Open, save and finish a run's checkpoints. Every rank makes the same calls; rank 0 writes."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from hvdtrain.checkpoint import gathering
from hvdtrain.checkpoint.backup.backups import Backups
from hvdtrain.checkpoint.disk_space import check_disk_space
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.lineage import Identity
from hvdtrain.checkpoint.recovery import Recovery
from hvdtrain.checkpoint.run_folder import ReplacedError, RunFolder
from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.checkpoint.staging import Staging
from hvdtrain.checkpoint.store import Store
from hvdtrain.config.schema import CheckpointConfig
from hvdtrain.distributed.world import World
from hvdtrain.errors import JobError
from hvdtrain.files import write_remedy
from hvdtrain.garbage_collection import automatic_collection

log = logging.getLogger(__name__)

# How long a failed job waits for a checkpoint that is being written, and then for its backups.
_LAST_WRITE_SECONDS, _LAST_UPLOAD_SECONDS = 5, 2


class Listener(Protocol):
    def flush_metrics(self) -> None: ...

    def sync_records(self) -> None: ...

    def checkpoint(self, step: int) -> None: ...

    def backup(self, place: str, step: int | None) -> None: ...

    def rebuild(self) -> None: ...


class Checkpointer:
    """Writes in the background, one checkpoint at a time.

    A checkpoint displaces older ones only once a good step has followed it: see `note_good`.
    """

    def __init__(
        self, world: World, folder: RunFolder, rules: CheckpointConfig, listener: Listener
    ) -> None:
        self._world, self._folder, self._rules, self._listener = world, folder, rules, listener
        self.backups = Backups(world, folder, rules)
        self._store, self._identity = Store(folder.path), Identity()
        self._staging = Staging(world)
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._good_until = 0
        # The last save, if no good step has followed it; and its content, if it is to be amended.
        self._unproven: int | None = None
        self._before_evaluation: Snapshot | None = None
        # For a sharded run, which has no such copy: each rank's checksum of it.
        self._checksums: list[int] | None = None
        self._is_lost = False
        self._went_back: str | None = None
        self._recovery: Recovery

    @automatic_collection(False)
    def open(self, go_back_to: int | None, settings: str) -> SharedSnapshot | None:
        """Claim the run folder. Returns the checkpoint to resume from, if there is one.

        `settings` is a digest of those that change the result.
        """
        world, snapshot = self._world, None
        self._went_back = None if go_back_to is None else f"{go_back_to}-{settings}"
        with world.fail_together():
            if world.rank == 0:
                self._folder.claim()
        self.backups.open()
        with world.fail_together():
            if world.rank == 0:
                self._recovery = Recovery(self._folder, self.backups.places)
                snapshot = self._recovery.read(go_back_to, self._went_back)
        return SharedSnapshot.of(world, snapshot)

    def begin(self, step: int, steps: int, checkpoint_bytes: int, scored: bool) -> str:
        """Make the folder a run's, if its checkpoints will fit. Returns the run's id."""
        with self._world.fail_together():
            if self._world.rank == 0:
                check_disk_space(self._folder, self._rules, steps, checkpoint_bytes, scored)
                self._identity = identity = self._recovery.commit(step)
                self._store = Store(
                    self._folder.path, identity.id or "", self._listener.sync_records
                )
                self.backups.begin(identity, not step, self._listener.backup)
        return self._world.broadcast_object(self._identity.id or "")

    def save(self, step: int, live: Callable[[], Snapshot], facts: dict[str, Any]) -> None:
        """`live` gives the state, not copied. `facts` go in the manifest.

        A save with `evaluation_due` among them may be followed by another of the same step.
        """
        if self._world.rank:
            return
        facts = self._signed(facts)
        earlier, self._before_evaluation, now = self._before_evaluation, None, live()
        if earlier and self._unproven == step and earlier.has_tensors_of(now):
            self._then(self._amend, step, replace(earlier, structure=now.structure), facts)
            return
        del earlier
        self.wait()  # first, since the copy takes the memory of the one that is being written
        if self._unproven not in (None, step):
            self._then(self._prune)
        snapshot, self._unproven = self._staging.copy(now), step
        if facts.get("evaluation_due"):
            self._before_evaluation = snapshot
        self._then(self._write, step, self._store.add, step, snapshot, facts)

    def save_shards(self, step: int, live: Snapshot, facts: dict[str, Any]) -> None:
        """This is `save` for a state that no rank holds whole, and so no rank can copy.

        All ranks wait while rank 0 writes the tensors. Checksums and syncing are in the background.
        """
        world, facts, checksums = self._world, self._signed(facts), None
        self.wait()
        live, may_amend = self._staging.own_share(live), False
        with contextlib.suppress(OSError):
            may_amend = self._unproven == step and not self._failure and step in self._store.own()
        if world.broadcast_object(may_amend or facts.get("evaluation_due")):
            checksums = world.allgather(gathering.checksum(live, world.rank))
        is_same, self._checksums = checksums == self._checksums, checksums
        if world.broadcast_object(may_amend and is_same):
            if world.rank == 0:
                self._then(self._write, step, self._store.amend, step, live.structure, facts)
            return
        tensors = gathering.whole_tensors(world, live)
        if world.rank == 0:
            if self._unproven not in (None, step):
                self._prune()
            self._unproven = step
            try:
                self._listener.flush_metrics()
                self._then(self._write, step, self._store.add_in_turn(step, live, tensors, facts))
            except OSError as error:
                self._note_failure(step, error)
        deque(tensors, maxlen=0)  # the other ranks send theirs, also if the disk is full

    def note_good(self, good_until: int) -> None:
        """The weights up to that step are known to train on."""
        self._good_until = good_until
        if self._unproven is not None and self._unproven <= good_until:
            self._unproven = self._before_evaluation = None
            self._then(self._prune)

    def last_good(self) -> int:
        """Return the latest step up to `note_good`'s that has a checkpoint, or 0."""
        self.wait()
        steps = {*self._store.steps(), *self.backups.steps()} if self._world.rank == 0 else ()
        latest = max((step for step in steps if step <= self._good_until), default=0)
        return self._world.broadcast_object(latest)

    def keep_folder(self) -> bool:
        """On rank 0, rebuild a run folder that has gone. Returns whether it had."""
        if self._world.rank:
            return False
        try:
            fate = self._folder.rebuild_if_gone(self._identity)
        except ReplacedError:
            raise
        except (OSError, JobError) as error:
            if not self._is_lost:
                log.warning(f"{self._folder} cannot be reached ({error}). Training goes on.")
            self._is_lost = True
            return False
        self._is_lost = False
        if fate:
            self._listener.rebuild()
            log.warning(
                f"The run folder has been {fate}, with its checkpoints. It is made again at "
                f"{self._folder}, and the run is saved there now."
            )
        return bool(fate)

    def has(self, step: int) -> bool:
        """Wait for the last write, and see that it has neither failed nor been deleted."""
        is_there = True
        with self._world.fail_together():
            self.wait()
            if self._world.rank == 0:
                self.keep_folder()
                is_there = not self._failure and step in self._store.steps()
        return self._world.broadcast_object(is_there)

    @automatic_collection(False)
    def finish(self) -> None:
        """Return once the last checkpoint is on disk."""
        with self._world.fail_together():
            self.wait()
            if self._failure:
                raise JobError(
                    f"The run's last checkpoint is missing. {self._failure} Then run the job "
                    "again; it resumes from the previous checkpoint."
                )

    def wait(self, seconds: float | None = None) -> None:
        """Wait for this rank's write. A rank may call this alone, as after a failure."""
        if self._thread:
            self._thread.join(seconds)

    def hurry(self) -> None:
        """Give a failed job's last checkpoint and its report a moment to reach safety."""
        self.wait(_LAST_WRITE_SECONDS)
        self.backups.flush(newest_only=True, seconds=_LAST_UPLOAD_SECONDS)

    def close(self) -> None:
        self.wait()
        self._staging.close()
        self.backups.close()

    def _then(self, work: Callable[..., None], *arguments: Any) -> None:
        """Do some work in the background, after all that is there."""

        def run(earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            work(*arguments)

        thread = threading.Thread(target=run, args=(self._thread,), daemon=True)
        thread.start()
        self._thread = thread

    def _signed(self, facts: dict[str, Any]) -> dict[str, Any]:
        return {**facts, "job": self._identity.job, "went_back": self._went_back}

    def _amend(self, step: int, snapshot: Snapshot, facts: dict[str, Any]) -> None:
        def write() -> None:
            if not self._failure and step in self._store.own():
                self._store.amend(step, snapshot.structure, facts)
            else:
                self._store.add(step, snapshot, facts)

        self._write(step, write)

    def _write(self, step: int, write: Callable[..., None], *arguments: Any) -> None:
        self._listener.flush_metrics()  # first, or the checkpoint may take all that a prune freed
        try:
            write(*arguments)
        except Exception as error:
            return self._note_failure(step, error)
        self._failure = None
        self._listener.checkpoint(step)
        self.backups.wake(self._good_until, step)

    def _note_failure(self, step: int, error: Exception) -> None:
        self._failure = (
            f"The checkpoint of step {step} could not be written in {self._store.folder}: "
            f"{error}. {write_remedy(error)}"
        )
        log.error(
            f"{self._failure} Older checkpoints are untouched, but if the job ends before a save "
            "succeeds, the work since the last one is lost."
        )

    def _prune(self) -> None:
        try:
            self._store.prune(self._rules, self._good_until)
        except OSError as error:
            log.warning(f"Old checkpoints could not be deleted: {error}.")
        self.backups.wake(self._good_until)
