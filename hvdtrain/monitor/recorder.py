"""Everything that a run leaves behind. Rank 0 has the `FolderRecorder`; the others, the base."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from hvdtrain.checkpoint import run_folder as names
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.checkpoint.store import Store
from hvdtrain.checkpoint.writer import Writer
from hvdtrain.cluster.watchdog.pulse import Failure
from hvdtrain.config.schema import Config
from hvdtrain.config.trees import to_yaml
from hvdtrain.errors import JobError, UsageError
from hvdtrain.files import replace_file, write_texts
from hvdtrain.monitor.console import Console, ProgressDisplay, format_scores
from hvdtrain.monitor.writers import JsonLines, TensorBoard
from hvdtrain.text import plural

log = logging.getLogger(__name__)


class Recorder:
    def open(self) -> Snapshot | None:
        """Claim the run folder. Returns the checkpoint to resume from, if there is one."""
        return None

    def begin(
        self, config: Config, environment: dict[str, Any], step: int, per_step: int
    ) -> str | None:
        """Start writing, after every check has passed. Returns the run's id."""
        return None

    def step(self, line: dict[str, Any], total: int, write: bool) -> None:
        pass

    def evaluation(
        self, step: int, val: dict[str, Any], is_best: bool, reports: dict[str, str]
    ) -> None:
        pass

    def save(self, step: int, take: Callable[[], Snapshot], score: float | None) -> None:
        pass

    def stop_requested(self) -> bool:
        return False

    def finish(self, summary: dict[str, Any]) -> None:
        pass

    def fail(self, failure: Failure) -> None:
        pass

    def close(self) -> None:
        pass


class FolderRecorder(Recorder):
    def __init__(self, folder: RunFolder, console: Console) -> None:
        self._folder, self._console = folder, console
        self._writers: list[Any] = []
        self._failing: set[str] = set()
        self._summary: dict[str, Any] = {}
        self._summary_lock = threading.Lock()
        self._next_look = 0.0

    def open(self) -> Snapshot | None:
        self._folder.claim()
        store = Store(self._folder.path)
        snapshot = store.newest_good()
        if not snapshot and (lost := self._folder.read(names.SUMMARY).get("checkpoint")):
            raise UsageError(
                f"{self._folder} was saved at step {lost}, but {store.folder} holds no checkpoint. "
                "Restore them from a copy, or start afresh in another run.dir."
            )
        return snapshot

    def begin(
        self, config: Config, environment: dict[str, Any], step: int, per_step: int
    ) -> str | None:
        folder = self._folder
        run_id = folder.mark_as_run()
        self._checkpoints = Writer(Store(folder.path, run_id), config, self._note_saved)
        self._console.copy_to(folder.path / names.LOG)
        replace_file(folder.path / names.CONFIG, to_yaml(config.to_dict()))
        folder.write(names.ENVIRONMENT, environment)
        kinds = [JsonLines, TensorBoard] if config.log.tensorboard else [JsonLines]
        self._writers = [kind(folder.path, step) for kind in kinds]
        self._display = ProgressDisplay(self._console.wants_bar, step)
        self._update(
            status="running",
            step=step,
            world_size=environment["world_size"],
            per_step=per_step,
            checkpoint=step or None,
            started=time.time(),
        )
        return run_id

    def step(self, line: dict[str, Any], total: int, write: bool) -> None:
        self._summary["step"] = line["step"]
        self._display.update(line, total)
        if write:
            self._write(line)

    def evaluation(
        self, step: int, val: dict[str, Any], is_best: bool, reports: dict[str, str]
    ) -> None:
        log.info(f"step {step:,}  val: {format_scores(val)}{'  (best)' if is_best else ''}")
        self._write({"step": step, "val": val})
        self._try("The task's reports", write_texts, self._folder.path / names.REPORTS, reports)

    def save(self, step: int, take: Callable[[], Snapshot], score: float | None) -> None:
        self._checkpoints.save(step, take, score)

    def stop_requested(self) -> bool:
        if (now := time.monotonic()) < self._next_look:
            return False
        self._next_look = now + 0.5
        return (self._folder.path / names.STOP).exists()

    def finish(self, summary: dict[str, Any]) -> None:
        self._display.close()
        self._checkpoints.wait()
        if self._checkpoints.failure:
            raise JobError(
                f"The run's last checkpoint is missing. {self._checkpoints.failure} "
                "Free some space and run the job again; it goes on from the one before."
            )
        self._update(**summary)
        (self._folder.path / names.STOP).unlink(missing_ok=True)
        if summary["unreadable"]:
            count = plural(len(summary["unreadable"]), "unreadable example")
            log.warning(f"{count} skipped; {names.SUMMARY} lists them.")
        scores = f" val: {format_scores(summary['val'])}" if summary["val"] else ""
        log.info(
            f"{summary['status'].capitalize()} at step {summary['step']:,} "
            f"({summary['reason']}).{scores}\nRun folder: {self._folder}"
        )

    def fail(self, failure: Failure) -> None:
        if self._summary:
            self._update(status="failed", error=asdict(failure))
            self._checkpoints.wait(5)

    def close(self) -> None:
        if self._summary:
            self._display.close()
            self._checkpoints.wait()
        for writer in self._writers:
            with contextlib.suppress(Exception):
                writer.close()
        self._folder.release()

    def _write(self, line: dict[str, Any]) -> None:
        line = {**line, "time": round(time.time(), 4)}
        for writer in self._writers:
            self._try(f"{type(writer).__name__} metrics", writer.write, line)

    def _note_saved(self, step: int) -> None:
        self._update(checkpoint=step)

    def _update(self, **changes: Any) -> None:
        with self._summary_lock:
            self._summary.update(changes)
            self._try(names.SUMMARY, self._folder.write, names.SUMMARY, dict(self._summary))

    def _try(self, what: str, write: Callable[..., None], *arguments: Any) -> None:
        """Losing a record is no reason to lose the run; say so once for each spell of failure."""
        try:
            write(*arguments)
            self._failing.discard(what)
        except Exception as error:
            if what not in self._failing:
                log.warning(f"{what} cannot be written ({error}). Training goes on.")
            self._failing.add(what)
