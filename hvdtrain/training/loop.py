"""The training loop. Every rank runs it alike; only the recorder differs."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvdtrain.activity import Timer, activity, phase
from hvdtrain.checkpoint.checkpointer import Checkpointer
from hvdtrain.checkpoint.run_folder import Interruption
from hvdtrain.data.fetcher import Fetcher
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.garbage_collection import automatic_collection, collect_after
from hvdtrain.monitor.profiling import Profiler
from hvdtrain.monitor.recorder import Recorder
from hvdtrain.training import divergence
from hvdtrain.training.evaluation import Evaluator, StoppedError
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.metrics import StepMetrics
from hvdtrain.training.progress import Progress
from hvdtrain.training.rehearsal.saving import rehearse_save
from hvdtrain.training.requests import RequestPoller
from hvdtrain.training.saving import Saver
from hvdtrain.training.skipped_steps import SkipReporter
from hvdtrain.training.state import TrainingState
from hvdtrain.training.step import TrainStep
from hvdtrain.training.stream import StepStream
from hvdtrain.training.triggers import PauseOrSaveRequests, Triggers

log = logging.getLogger(__name__)


@dataclass
class Loop:
    world: World
    progress: Progress
    stream: StepStream
    fetcher: Fetcher
    train_step: TrainStep
    triggers: Triggers
    request_poller: RequestPoller
    skips: SkipReporter
    metrics: StepMetrics
    hooks: Hooks
    evaluator: Evaluator
    state: TrainingState
    checkpointer: Checkpointer
    saver: Saver
    recorder: Recorder
    profiler: Profiler
    # Why an evaluation within a save was cut short.
    _pause: str | None = None

    def run(self) -> dict[str, Any]:
        """Train until the run finishes or pauses. Returns its summary."""
        progress, triggers, stream = self.progress, self.triggers, self.stream
        pause, first = triggers.why_paused(progress, PauseOrSaveRequests()), progress.step + 1
        with self._training():
            if progress.evaluation_due:  # the last job ended in it
                activity.step = progress.step
                pause = self._evaluate() or pause
                self._save()
            while not (pause or triggers.why_finished(progress)):
                step = stream.next_step()
                activity.step = step.number
                self.fetcher.reached(step.number, step.epoch)
                self.profiler.before(step.number)
                requests = self.request_poller.poll()
                result = self.train_step.run(step, stream.batches, progress, requests)
                progress.advance(step)
                stream.balancer.record(len(step.microbatches), result.timings)
                is_local = self.train_step.main.objective.is_local
                divergence.note_step(progress, step, result, is_local)
                self.checkpointer.note_good(progress.good_until)
                self.skips.report(step, result, progress)
                self.hooks.call("on_step", self.metrics.record(step, result, progress))
                self.profiler.after(step.number)
                collect_after(step.number)

                if step.number == first:  # the optimizer and the hooks now have their state
                    rehearse_save(self.state, self.world)
                if triggers.why_finished(progress):
                    self.skips.require_learning(result.decision, progress)
                    self.skips.warn_of_idle_phases(progress)
                pause = self._evaluate_and_save(step.ends_epoch, result.requests)
        with phase("finishing"):
            self.profiler.stop()
            return self._finish(pause)

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        self._saved = self.progress.step, self.progress.evaluation_due
        self.progress.evaluation_due &= self.triggers.has_val
        self.evaluator.should_stop = self.request_poller.is_stopping
        self.request_poller.start()
        self.train_step.clock.start()
        reading = self.stream.batches
        with phase("the training loop"), reading, self.fetcher, automatic_collection(False):
            yield

    @contextlib.contextmanager
    def _between_steps(self, name: Timer, long_running: bool = False) -> Iterator[None]:
        self.train_step.equalize_weights()
        with phase(name, name, long_running), automatic_collection(True):
            yield

    def _evaluate_and_save(self, ends_epoch: bool, requests: PauseOrSaveRequests) -> str | None:
        """Do what is due after a step. Returns why the run pauses, if it does."""
        progress, triggers = self.progress, self.triggers
        pause = triggers.why_paused(progress, requests)
        progress.evaluation_due = triggers.should_evaluate(progress, ends_epoch)
        is_due = triggers.should_save(progress, ends_epoch, requests)
        if progress.evaluation_due and not (requests.signal or requests.stop_command):
            # Hooks may count on one on_checkpoint in a step, after its on_evaluation.
            may_save_first = not self.hooks.listeners("on_checkpoint")
            if may_save_first and (is_due or pause or triggers.why_finished(progress)):
                self._save()
            pause = self._evaluate() or pause
            is_due |= triggers.should_save(progress, ends_epoch, requests)
        if is_due:
            self._save()
        return pause

    def _evaluate(self) -> str | None:
        """Returns why the run pauses, if that has cut the evaluation short."""
        metric, outcome = self.triggers.eval.metric, None
        self.progress.evaluation_due = True
        with (
            self._between_steps("evaluation"),
            self.train_step.evaluation_weights(),
            contextlib.suppress(StoppedError),
        ):
            outcome = self.evaluator.run(self.state.task)
        if not outcome:
            self.evaluator.reset_metrics()
            asked = map(any, zip(*self.world.allgather(self.request_poller.poll()), strict=True))
            log.info("The evaluation is cut short to pause the run. A resume will repeat it first.")
            return self.triggers.why_paused(self.progress, PauseOrSaveRequests(*asked))
        val, reports = outcome
        try:
            score = self.evaluator.score(val, metric)
        except SharedError:
            self._save()
            raise
        if not math.isfinite(score) and None not in self.progress.scores.values():
            log.warning(
                f"eval.metric ({metric}) is {score}, so this step cannot be the best, and "
                "counts against eval.patience. Look for a division by 0 in the scores."
            )
        self.progress.note_score(val, score)
        for scheduler in filter(None, (e.optimizer.scheduler for e in self.train_step.phases)):
            scheduler.note_score(score, is_first=len(self.progress.scores) == 1)
        self.recorder.evaluation(self.progress.step, val, self.best(), reports)
        self.recorder.media(self.progress.step, self.evaluator.media)
        self.hooks.call("on_evaluation", dict(val))
        self.evaluator.reset_metrics()
        return None

    def _save(self, again: bool = False) -> None:
        """Save, unless nothing has changed since the last time."""
        progress = self.progress
        if self._saved == (progress.step, progress.evaluation_due) and not again:
            return
        with self._between_steps("saving", long_running=True):
            self.hooks.call("on_checkpoint")
            # That may have finished the run, which must not end without its scores.
            unscored = progress.step not in progress.scores and not progress.evaluation_due
            if progress.stopped_by and unscored and self.triggers.has_val:
                self._pause = self._evaluate()
            self.train_step.prepare_save()
            self.saver.save(progress)
        self._saved = progress.step, progress.evaluation_due
        self.request_poller.note_saved()

    def best(self) -> dict[str, Any] | None:
        best = next(iter(self.triggers.ranking(self.progress)), None)
        return (
            {"step": best, self.triggers.eval.metric: self.progress.scores[best]} if best else None
        )

    def _finish(self, pause: str | None) -> dict[str, Any]:
        progress, clock, checkpointer = self.progress, self.train_step.clock, self.checkpointer
        self._save()
        with self._between_steps("saving", long_running=True):
            if progress.step and not checkpointer.has(progress.step):
                self._save(again=True)
            sha256 = self.state.weights_sha256()  # first, since a forward pass may change them
            checkpointer.note_good(self.saver.guard.good_at_the_end(progress))
            checkpointer.finish()
        finished = None if progress.evaluation_due else self.triggers.why_finished(progress)
        # Timings travel with the next step, so the last step's have not, nor those since.
        timings = np.array(self.world.allgather(clock.stop()))
        with phase("saving", long_running=True), self.world.fail_together():
            summary = {
                "status": "finished" if finished else "paused",
                "reason": finished or pause or self._pause,
                "step": progress.step,
                "epoch": progress.epoch,
                "weights_sha256": sha256,
                "val": progress.val,
                "best": self.best(),
                "skipped_steps": progress.skipped,
                "unreadable": progress.unreadable,
            }
            self.recorder.finish(summary, timings[:, 0], timings[:, 1], clock.gradients_ready())
            is_urgent = summary["reason"] in list(Interruption)
            checkpointer.backups.flush(newest_only=is_urgent)
        summary["world_size"] = self.world.size
        has_logged = self.hooks.call("on_end", dict(summary))
        with phase("finishing the logs", long_running=True), self.world.fail_together():
            self.recorder.close_writers()
            if has_logged:
                checkpointer.backups.flush(newest_only=is_urgent)
        return summary
