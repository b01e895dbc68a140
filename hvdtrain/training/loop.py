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
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.garbage_collection import automatic_collection, collect_after
from hvdtrain.monitor.profiling import Profiler
from hvdtrain.monitor.recorder import Recorder
from hvdtrain.training.evaluation import Evaluator
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.metrics import StepMetrics
from hvdtrain.training.progress import Progress
from hvdtrain.training.rehearsal.saving import rehearse_save
from hvdtrain.training.requests import RequestPoller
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
    train_step: TrainStep
    triggers: Triggers
    request_poller: RequestPoller
    skips: SkipReporter
    metrics: StepMetrics
    hooks: Hooks
    evaluator: Evaluator
    state: TrainingState
    checkpointer: Checkpointer
    recorder: Recorder
    profiler: Profiler

    def run(self) -> dict[str, Any]:
        """Train until the run finishes or pauses. Returns its summary."""
        progress, triggers, stream = self.progress, self.triggers, self.stream
        pause, first = triggers.why_paused(progress, PauseOrSaveRequests()), progress.step + 1
        with self._training():
            while not (pause or triggers.why_finished(progress)):
                step = stream.next_step()
                activity.step = step.number
                self.profiler.before(step.number)
                requests = self.request_poller.poll()
                result = self.train_step.run(step, stream.batches, progress, requests)
                progress.advance(step)
                stream.balancer.record(len(step.microbatches), result.timings)
                self.skips.report(step, result, progress)
                self.hooks.call("on_step", self.metrics.record(step, result, progress))
                self.profiler.after(step.number)
                collect_after(step.number)

                if step.number == first:  # the optimizer and the hooks now have their state
                    rehearse_save(self.state, self.world)
                if triggers.why_finished(progress):
                    self.skips.require_learning(result.decision, progress)
                pause = triggers.why_paused(progress, result.requests)
                if triggers.should_evaluate(progress, step.ends_epoch):
                    self._evaluate()
                if triggers.should_save(progress, step.ends_epoch, result.requests):
                    self._save()
        with phase("finishing"):
            self.profiler.stop()
            return self._finish(pause)

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        self._saved_step = self.progress.step
        self.request_poller.start()
        self.train_step.clock.start()
        with phase("the training loop"), self.stream.batches, automatic_collection(False):
            yield

    @contextlib.contextmanager
    def _between_steps(self, name: Timer, long_running: bool = False) -> Iterator[None]:
        self.train_step.parallel.equalize_weights()
        with phase(name, name, long_running), automatic_collection(True):
            yield

    def _evaluate(self) -> None:
        metric = self.triggers.eval.metric
        with self._between_steps("evaluation"), self.train_step.evaluation_weights():
            val, reports = self.evaluator.run(self.state.task)
        try:
            score = self.evaluator.score(val, metric)
        except SharedError:
            self._save(may_evaluate=False)
            raise
        if not math.isfinite(score) and None not in self.progress.scores.values():
            log.warning(
                f"eval.metric ({metric}) is {score}, so this step cannot be the best, and "
                "eval.patience counts it as no better. Look for a division by 0 in the scores."
            )
        self.progress.note_score(val, score)
        if scheduler := self.train_step.optimizer.scheduler:
            scheduler.note_score(score, is_first=len(self.progress.scores) == 1)
        self.recorder.evaluation(self.progress.step, val, self._best(), reports)
        self.hooks.call("on_evaluation", dict(val))
        self.evaluator.reset_metrics()

    def _save(self, may_evaluate: bool = True) -> None:
        progress, step = self.progress, self.progress.step
        with self._between_steps("saving", long_running=True):
            self.hooks.call("on_checkpoint")
            # That may have finished the run, which must not end without its scores.
            unscored = progress.stopped_by and step not in progress.scores
            if unscored and may_evaluate and self.triggers.has_val:
                self._evaluate()
            self.checkpointer.save(step, self.state, progress.scores.get(step))
        self._saved_step = step
        self.request_poller.note_saved()

    def _best(self) -> dict[str, Any] | None:
        best = next(iter(self.triggers.ranking(self.progress)), None)
        return (
            {"step": best, self.triggers.eval.metric: self.progress.scores[best]} if best else None
        )

    def _finish(self, pause: str | None) -> dict[str, Any]:
        progress, clock = self.progress, self.train_step.clock
        finished = self.triggers.why_finished(progress)
        if self._saved_step != progress.step:
            self._save()
        with self._between_steps("saving", long_running=True):
            self.checkpointer.finish()
        # Timings travel with the next step, so the last step's have not, nor those since.
        timings = np.array(self.world.allgather(clock.stop()))
        with phase("saving", long_running=True), self.world.fail_together():
            summary = {
                "status": "finished" if finished else "paused",
                "reason": finished or pause,
                "step": progress.step,
                "epoch": progress.epoch,
                "weights_sha256": self.state.weights_sha256(),
                "val": progress.val,
                "best": self._best(),
                "skipped_steps": progress.skipped,
                "unreadable": progress.unreadable,
            }
            self.recorder.finish(summary, timings[:, 0], timings[:, 1])
        summary["world_size"] = self.world.size
        self.hooks.call("on_end", dict(summary))
        return summary
