"""A run's metrics, events and summary. Rank 0 has the `FolderRecorder`; the others, the base."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from hvdtrain.checkpoint import run_folder as names
from hvdtrain.checkpoint.appender import Appender
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.config.schema import Config
from hvdtrain.config.trees import to_yaml
from hvdtrain.distributed.watchdog.heartbeat import Failure
from hvdtrain.errors import file_error
from hvdtrain.files import replace_file, to_json, write_remedy, write_texts
from hvdtrain.media import Media
from hvdtrain.monitor.console import Console, ProgressDisplay, format_scores
from hvdtrain.monitor.diagnosis import Diagnoser
from hvdtrain.monitor.job_record import JobRecord, keep_unrecorded_job
from hvdtrain.monitor.meter import Measured, Meter
from hvdtrain.monitor.peak_flops import peak_flops
from hvdtrain.monitor.writer_process import WriterProcess
from hvdtrain.monitor.writers import JsonLines, MediaLines, TensorBoard
from hvdtrain.text import plural

log = logging.getLogger(__name__)

_SUMMARY_SECONDS = 5
# How long the end of a job waits for git: of one that ends well, and of any other.
_RECORD_SECONDS, _LAST_RECORD_SECONDS = 5, 1
_CARRIED = ("total_steps", "diagnosis", "noise_scale", "speed", "timing")
Facts = dict[str, Any]


@dataclass(frozen=True)
class Start:
    """Where a job starts, and its steps' shape. `unit` is what the examples' sizes count."""

    step: int
    per_step: int
    split: int
    examples: int
    unit: str | None
    # The checkpoint's scores, and whether its step's evaluation is still to come.
    val: Facts
    best: Facts | None
    evaluation_due: bool
    # What training on one `unit` costs, if the task says.
    flops: float | None = None
    # Phases and joint losses do, which rules out sync=local.
    needs_equal_weights: bool = False


class Recorder:
    def begin(self, config: Config, environment: Facts, start: Start) -> None:
        """Start writing, once the folder is a run's."""

    def step(self, line: Facts, measured: Measured, total: int, write: bool) -> None:
        pass

    def evaluation(
        self, step: int, val: Facts, best: Facts | None, reports: dict[str, str]
    ) -> None:
        pass

    def media(self, step: int, logged: list[Media]) -> None:
        """Take encoded text and images, after that step's line or its evaluation's."""

    def flush_metrics(self) -> None:
        """Try again to write the lines that the disk has refused."""

    def sync_records(self) -> None:
        """A checkpoint is about to appear, and a resume will not repeat the steps before it."""

    def checkpoint(self, step: int) -> None:
        """A checkpoint is on disk. This is called from the thread that wrote it."""

    def backup(self, place: str, step: int | None) -> None:
        """A copy or the mirror now has that step. This too comes from another thread."""

    def rebuild(self) -> None:
        """The folder has been made anew."""

    def note(self, **facts: Any) -> None:
        """Add to the summary."""

    def finish(
        self, summary: Facts, last: np.ndarray, closing: np.ndarray, ready: list[float]
    ) -> None:
        """`last` and `closing` are the timings of the last step and of what followed it.

        `ready` is from `Clock.gradients_ready`.
        """

    def close_writers(self) -> None:
        """After `finish`, once the hooks can log no more."""

    def fail(self, failure: Failure) -> None:
        pass

    def close(self) -> None:
        pass


class FolderRecorder(Recorder):
    def __init__(
        self, folder: RunFolder, console: Console, config: Config, record: JobRecord
    ) -> None:
        self._folder, self._console = folder, console
        self._record, self._media_megabytes = record, config.log.media_megabytes
        self._media: MediaLines | None = None
        # What hooks log in on_start, while the job may still be refused.
        self._early_media: list[Media] = []
        self._evaluated_step: int | None = None
        self._is_media_full = False
        self._files: list[JsonLines | TensorBoard] = []
        self._writers: list[WriterProcess] = []
        self._failing: set[str] = set()
        self._summary: Facts = {}
        self._summary_lock = threading.Lock()
        self._next_summary = 0.0
        self._saved_step: int | None = None
        self._backups: dict[str, int | None] = {}

    def begin(self, config: Config, environment: Facts, start: Start) -> None:
        step, per_step = start.step, start.per_step
        folder, tree, ranks = self._folder, config.to_dict(), environment["world_size"]
        self._run_id = run_id = str(folder.run_id)
        # Going back is one job's business, and no setting of the run.
        self._config = to_yaml({**tree, "run": {**tree["run"], "resume_from": None}})
        self._environment, identity = environment, folder.identity
        self._job = identity.job
        self._evaluated_step = None if start.evaluation_due else step
        # A job that returns to an abandoned checkpoint shares only the steps before that fork.
        shared = min([step, *(at for job, at in identity.forks if job == identity.job)])
        is_due = start.evaluation_due and shared == step
        keep_unrecorded_job(folder.path, self._job)
        try:
            self._describe_run()
            self._files = [JsonLines(folder.path, step, start.evaluation_due)]
            # Step 0 has only what on_start logged, which this job logs again.
            self._media = MediaLines(folder.path, shared or -1, is_due)
            if config.log.tensorboard:
                self._files.append(TensorBoard(folder.path, shared or -1, is_due))
        except OSError as error:
            problem = f"{folder} cannot be written: {error}."
            raise file_error(problem, write_remedy(error), error) from error
        self._console.copy_to(folder.path / names.LOG)
        chosen = config.log.writer_nodes().items()
        self._writers = [WriterProcess(*each, folder.path, run_id, tree) for each in chosen]
        self.media(step, self._early_media)
        diagnoser = Diagnoser(config, environment["ranks"], per_step, start.needs_equal_weights)
        peak = peak_flops(environment["ranks"], config.train.precision)
        self._meter = Meter(diagnoser, start.unit, start.examples, start.flops, peak)
        self._display = ProgressDisplay(
            self._console.wants_bar, step, self._meter.describe_rate, list(config.phase_nodes())
        )
        earlier = folder.read(names.SUMMARY)
        self._event("resumed" if step else "started", step, world_size=ranks)
        self._update(
            status="running",
            step=step,
            world_size=ranks,
            per_step=per_step,
            split=start.split,
            checkpoint=step or None,
            started=time.time(),
            **({"val": start.val, "best": start.best} if step else {}),
            # What a job with no steps left would otherwise lose.
            **{key: earlier[key] for key in _CARRIED if step and key in earlier},
        )
        # Last, so that the summary can record a refusal.
        for writer in self._writers:
            writer.wait_until_built()

    def step(self, line: Facts, measured: Measured, total: int, write: bool) -> None:
        self._meter.add(measured)
        self._display.update(line, total, measured.step.size)
        self._summary.update(step=line["step"], total_steps=total)
        if write:
            self._write({**line, **self._meter.for_line()})
        if (now := time.monotonic()) >= self._next_summary:
            self._next_summary = now + _SUMMARY_SECONDS
            self._update(loss=line["loss"], epoch=line["epoch"], **self._meter.summary())

    def evaluation(
        self, step: int, val: Facts, best: Facts | None, reports: dict[str, str]
    ) -> None:
        mark = "  (best)" if best and best["step"] == step else ""
        log.info(f"step {step:,}  val: {format_scores(val)}{mark}")
        self._write({"step": step, "val": val})
        self._summary.update(val=val, best=best)
        self._evaluated_step = step
        self._try("The task's reports", write_texts, self._folder.path / names.REPORTS, reports)

    def media(self, step: int, logged: list[Media]) -> None:
        if not (file := self._media):
            self._early_media += logged
            return
        for media in logged:
            if file.is_new(step, media) and self._has_room(file, media):
                self._try(file.name, file.write_media, step, media, step == self._evaluated_step)
                for writer in (*self._files, *self._writers):
                    if not isinstance(writer, JsonLines):
                        self._try(writer.name, writer.write_media, step, media)

    def flush_metrics(self) -> None:
        for file in self._files:
            if isinstance(file, JsonLines):
                self._try(file.name, file.write_waiting)

    def sync_records(self) -> None:
        for file in self._open_files():
            self._try(file.name, file.sync)

    def checkpoint(self, step: int) -> None:
        self._update(checkpoint=step)
        if step != self._saved_step:  # not again after its evaluation
            self._event("checkpoint", step)
        self._saved_step = step

    def backup(self, place: str, step: int | None) -> None:
        self._backups = {**self._backups, place: step}
        if self._summary:
            self._update()

    def rebuild(self) -> None:
        self._try(names.CONFIG, self._describe_run)
        for file in self._open_files():
            self._try(file.name, file.move_back)
        self._update(checkpoint=None)

    def note(self, **facts: Any) -> None:
        self._update(**facts)

    def finish(
        self, summary: Facts, last: np.ndarray, closing: np.ndarray, ready: list[float]
    ) -> None:
        self._display.close()
        self._update(**summary, **self._meter.finish(last, closing, ready))
        self._event(summary["status"], summary["step"], reason=summary["reason"])
        (self._folder.path / names.STOP).unlink(missing_ok=True)
        self._record.wait(_RECORD_SECONDS)
        if summary["unreadable"]:
            count = plural(len(summary["unreadable"]), "unreadable example")
            log.warning(f"This run has skipped {count}; {names.SUMMARY} lists them.")
        scores = f" val: {format_scores(summary['val'])}" if summary["val"] else ""
        log.info(
            f"{summary['status'].capitalize()} at step {summary['step']:,} "
            f"({summary['reason']}).{scores}\nRun folder: {self._folder}"
        )

    def close_writers(self) -> None:
        while self._writers:
            self._writers.pop().close(self._summary["status"])

    def fail(self, failure: Failure) -> None:
        if self._summary and not self._is_replaced():
            self._update(status="failed", error=asdict(failure))
            self._event("failed", self._summary["step"], reason=failure.report.partition("\n")[0])
            while self._writers:
                self._writers.pop().close("failed", seconds=2)

    def close(self) -> None:
        if self._summary:
            self._display.close()
            self._record.wait(_LAST_RECORD_SECONDS)
        for file in self._open_files():
            try:
                file.close()
            except OSError as error:
                log.warning(f"The end of {file.name} is lost ({error}). {write_remedy(error)}")

    def _open_files(self) -> list[Appender | TensorBoard]:
        return [*self._files, *filter(None, [self._media])]

    def _has_room(self, file: MediaLines, media: Media) -> bool:
        if not self._is_media_full and file.size >= self._media_megabytes * 1e6:
            self._is_media_full = True
            log.warning(
                f"The logged text and images have reached log.media_megabytes="
                f"{self._media_megabytes:g}, so {media.name!r} and all later ones are not kept. "
                "Training goes on. Raise that limit, or log less often."
            )
        return not self._is_media_full

    def _is_replaced(self) -> bool:
        """Has another run's folder taken this one's path?"""
        return self._folder.read(names.IDENTITY).get("id", self._run_id) != self._run_id

    def _describe_run(self) -> None:
        replace_file(self._folder.path / names.CONFIG, self._config)
        self._folder.write(names.ENVIRONMENT, self._environment)
        files = {names.CONFIG: self._config, names.ENVIRONMENT: to_json(self._environment, 2)}
        self._record.write(self._folder.path, self._job, files)

    def _write(self, line: Facts) -> None:
        line = {**line, "time": round(time.time(), 4)}
        for writer in (*self._files, *self._writers):
            self._try(writer.name, writer.write, line)

    def _event(self, event: str, step: int, **facts: Any) -> None:
        self._try(names.EVENTS, partial(self._folder.note_event, event, step, **facts))

    def _update(self, **changes: Any) -> None:
        with self._summary_lock:
            self._summary.update(changes, updated=time.time())
            if self._backups:
                self._summary["backups"] = self._backups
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
