"""Open, save and finish a run's checkpoints. Every rank makes the same calls; rank 0 writes."""

import logging
import threading
from collections.abc import Callable
from typing import Any, Protocol

from hvdtrain.checkpoint.disk_space import check_disk_space
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.replicas import broadcast_state, diverged_ranks
from hvdtrain.checkpoint.run_folder import SUMMARY, RunFolder
from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.checkpoint.store import Store
from hvdtrain.config.schema import CheckpointConfig, EvalConfig
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.errors import JobError, UsageError
from hvdtrain.text import some

log = logging.getLogger(__name__)


class Saveable(Protocol):
    def weights(self) -> dict[str, Any]: ...

    def snapshot(self) -> Snapshot: ...


class Checkpointer:
    """Writes in the background, one checkpoint at a time, and then calls `on_saved(step)`.

    With `repair_replicas`, ranks whose weights have drifted take rank 0's, and are no error.
    """

    def __init__(
        self,
        world: World,
        folder: RunFolder,
        rules: CheckpointConfig,
        evaluation: EvalConfig,
        repair_replicas: bool,
        on_saved: Callable[[int], None],
    ) -> None:
        self._world, self._folder, self._rules = world, folder, rules
        self._ranked_by = {"metric": evaluation.metric, "mode": evaluation.direction}
        self._repair_replicas, self._on_saved = repair_replicas, on_saved
        self._store = Store(folder.path)
        self._thread: threading.Thread | None = None
        self._failure: str | None = None

    def open(self) -> SharedSnapshot | None:
        """Claim the run folder. Returns the checkpoint to resume from, if there is one."""
        self._check_run_is_with_rank_0()
        with self._world.fail_together():
            snapshot = self._claim_and_read() if self._world.rank == 0 else None
        return SharedSnapshot.of(self._world, snapshot)

    def begin(self, steps: int, checkpoint_bytes: int, scored: bool) -> str:
        """Make the folder a run's, if its checkpoints will fit. Returns the run's id."""
        run_id = ""
        with self._world.fail_together():
            if self._world.rank == 0:
                check_disk_space(self._folder, self._rules, steps, checkpoint_bytes, scored)
                run_id = self._folder.mark_as_run()
                self._store = Store(self._folder.path, run_id)
        return self._world.broadcast_object(run_id)

    def save(self, step: int, state: Saveable, score: float | None) -> None:
        self._compare_replicas(step, state.weights())
        if self._world.rank == 0:
            self.wait()  # first, so that one snapshot is in memory and not two
            arguments = (step, state.snapshot(), score)
            self._thread = threading.Thread(target=self._write, args=arguments, daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """Return once the last checkpoint is on disk."""
        with self._world.fail_together():
            self.wait()
            if self._failure:
                raise JobError(
                    f"The run's last checkpoint is missing. {self._failure} "
                    "Free some space and run the job again; it goes on from the one before."
                )

    def wait(self, seconds: float | None = None) -> None:
        """Wait for this rank's write. A rank may call this alone, as after a failure."""
        if self._thread:
            self._thread.join(seconds)

    def _check_run_is_with_rank_0(self) -> None:
        """Refuse to start afresh, or from further back, when another host has the run."""
        world, folder = self._world, self._folder
        if len(set(world.hosts)) == 1:
            return
        try:
            newest = max(self._store.steps(), default=0) if folder.run_id else 0
        except (UsageError, OSError):
            newest = 0
        steps = world.allgather(newest)
        if max(steps) > steps[0]:
            host, first = world.hosts[steps.index(max(steps))], world.hosts[0]
            has = f"has it only to step {steps[0]}" if steps[0] else "does not have it"
            raise SharedError(
                f"The run is in {host}:{folder.path}, at step {max(steps)}, but rank 0 is on "
                f"{first}, which {has}. List {host} first among the hosts, or copy the folder to "
                f"{first}.",
                exit_status=2,
            )

    def _claim_and_read(self) -> Snapshot | None:
        self._folder.claim()
        snapshot = self._store.newest_good()
        if not snapshot and (lost := self._folder.read(SUMMARY).get("checkpoint")):
            raise UsageError(
                f"{self._folder} was saved at step {lost}, but {self._store.folder} holds no "
                "checkpoint. Restore them from a copy, or start afresh in another run.dir."
            )
        return snapshot

    def _compare_replicas(self, step: int, weights: dict[str, Any]) -> None:
        ranks, names = diverged_ranks(self._world, weights)
        if not ranks:
            return
        fault = (
            f"At step {step} the weights on {self._world.name(*ranks)} differ from the other "
            f"ranks' in {some(names, 4)}"
        )
        if not self._repair_replicas:
            raise SharedError(
                f"{fault}, so this step is not saved. Code that changes parameters outside the "
                "optimizer does that (keep such state in buffers), and so does faulty hardware."
            )
        log.warning(f"{fault}, as unlike hardware rounds differently. All now take rank 0's.")
        broadcast_state(self._world, weights)

    def _write(self, step: int, snapshot: Snapshot, score: float | None) -> None:
        try:
            self._store.add(step, snapshot, {**self._ranked_by, "score": score})
        except Exception as error:
            self._failure = f"The checkpoint of step {step} could not be written: {error}."
            log.error(
                f"{self._failure} Older checkpoints are untouched. Free some space in "
                f"{self._store.folder}, or work since the last one will be lost."
            )
            return
        self._failure = None
        self._on_saved(step)
        try:
            self._store.prune(self._rules)
        except OSError as error:
            log.warning(f"Old checkpoints could not be deleted: {error}.")
