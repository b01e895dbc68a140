"""The training loop. Every rank runs it alike; only the recorder differs."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hvdtrain.activity import activity
from hvdtrain.config.schema import Config
from hvdtrain.data.loader import LoaderOptions, load
from hvdtrain.data.plan import Microbatch, Plan, Step
from hvdtrain.data.prefetcher import Prefetcher
from hvdtrain.data.source import Source
from hvdtrain.distributed.signals import Signals
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.monitor.meter import Measured
from hvdtrain.monitor.profiling import Profiler
from hvdtrain.monitor.recorder import Recorder
from hvdtrain.monitor.timings import Column
from hvdtrain.text import suggestion
from hvdtrain.training.balancer import Balancer
from hvdtrain.training.evaluation import Evaluator
from hvdtrain.training.garbage_collection import automatic_collection, collect_after
from hvdtrain.training.optim.lr_schedule import LrSchedule
from hvdtrain.training.outcome import Outcome
from hvdtrain.training.progress import Progress
from hvdtrain.training.resume import total_steps
from hvdtrain.training.skipped_steps import report_skipped
from hvdtrain.training.state import TrainingState

_STOP_REASONS = ("a signal", "hvdtrain stop", "train.max_minutes")


@dataclass
class Loop:
    config: Config
    world: World
    source: Source
    plan: Plan
    loader_options: LoaderOptions
    rate: LrSchedule
    balancer: Balancer
    state: TrainingState
    evaluator: Evaluator
    recorder: Recorder
    profiler: Profiler
    signals: Signals

    def run(self) -> dict[str, Any]:
        """Train until the run finishes or pauses. Returns its summary."""
        progress, config, stepper = self.progress, self.config, self.state.stepper
        steps, deal = self.plan.steps(progress.position), self.balancer.turns(deciding=True)
        pause = self._planned_pause()
        with self._started() as batches:
            while not (pause or progress.why_finished(config)):
                step, activity.step = next(steps), progress.step + 1
                self.profiler.before(activity.step)
                owners = deal(len(step.microbatches))
                factor = self.rate.factor(progress.step, progress.examples, progress.microbatches)
                outcome = stepper.run(
                    activity.step, owners, batches, factor, self._noise(), self._requests()
                )
                progress.advance(step)
                self._evaluated = False
                self.balancer.note(outcome.timings)
                report_skipped(outcome, step, owners, progress, self.source, self.world, config)
                if self.state.average and not outcome.skipped:
                    self.state.average.update(progress.step - progress.skipped)
                self.state.hooks.call("on_step", progress, self._record(step, outcome, factor))
                self.profiler.after(progress.step)
                collect_after(progress.step)

                *stops, save_asked = outcome.requests
                asked = next(itertools.compress(_STOP_REASONS, stops), None)
                pause = asked or self._planned_pause()
                if self._evaluation_due(step):
                    self._evaluate()
                if save_asked or self._save_due(step):
                    self._save()
        return self._finish(pause)

    @contextlib.contextmanager
    def _started(self) -> Iterator[Prefetcher]:
        self._start_time = self._saved_time = time.monotonic()
        self._saved_step = self.progress.step
        self.state.stepper.clock.restart()
        batches = load(
            self.source, self._share(), self.loader_options, self.config.loader.max_unreadable > 0
        )
        with contextlib.closing(batches), automatic_collection(False):
            feed = Prefetcher(batches, self.loader_options.device)
            yield feed
            feed.finish()
        self.profiler.stop()

    @contextlib.contextmanager
    def _between_steps(self, phase: Column) -> Iterator[None]:
        self.state.stepper.average_weights()
        with automatic_collection(True):
            yield
        self.state.stepper.clock.lap(phase)

    def probe_memory(self) -> None:
        """Try the largest and the longest microbatch now, not hours into the run."""
        if self.plan.sizes is None:
            return  # all are alike, so the first step will tell
        epoch = self.plan.epoch(self.progress.position.epoch)
        hardest = [epoch[number] for number in dict.fromkeys([int(epoch.costs.argmax()), 0])]
        for loaded in load(
            self.source, hardest, replace(self.loader_options, workers=0), tolerant=True
        ):
            if loaded.batch is not None:
                self.state.stepper.probe_memory(loaded)
        activity.examples = None
        activity.enter("start-up", long_running=True)

    @property
    def progress(self) -> Progress:
        return self.state.progress

    def _share(self) -> Iterator[Microbatch]:
        """Yield this rank's microbatches, from the current position to the end of the run."""
        train, steps = self.config.train, self.plan.steps(self.progress.position)
        if train.max_steps:
            steps = itertools.islice(steps, max(0, train.max_steps - self.progress.step))
        else:
            steps = itertools.takewhile(lambda step: step.epoch < train.epochs, steps)
        deal = self.balancer.turns(deciding=False)
        return (
            microbatch
            for step in steps
            for microbatch, rank in zip(
                step.microbatches, deal(len(step.microbatches)), strict=True
            )
            if rank == self.world.rank
        )

    def _noise(self) -> float | None:
        train, done = self.config.train, self.rate.reference_steps(self.progress.microbatches)
        return train.weight_noise if done >= train.weight_noise_from else None

    def _requests(self) -> list[bool]:
        """Return this rank's wishes: to stop, for each of `_STOP_REASONS`, and to save."""
        now = time.monotonic()
        limit, period = self.config.train.max_minutes, self.config.checkpoint.every_minutes
        return [
            self.signals.pause,
            self.recorder.stop_requested(),
            limit is not None and now - self._start_time >= limit * 60,
            period is not None and now - self._saved_time >= period * 60,
        ]

    def _planned_pause(self) -> str | None:
        last = self.config.train.stop_after
        return f"train.stop_after={last}" if last and self.progress.step >= last else None

    def _record(self, step: Step, outcome: Outcome, factor: float) -> dict[str, Any]:
        progress, config = self.progress, self.config
        activity.enter("logging")
        line: dict[str, Any] = {
            "step": progress.step,
            "epoch": step.epoch,
            "loss": outcome.loss,
            "lr": config.optim.lr * factor,
            "grad_norm": outcome.grad_norm,
            "examples": step.examples - len(outcome.unreadable),
        }
        if outcome.skipped:
            line["skipped"] = outcome.skipped
        if scale := self.state.stepper.loss_scale:
            line["loss_scale"] = scale.value
        if step.ends_epoch or progress.step == self._saved_step + 1:
            self._total = total_steps(config, progress, self.plan)
        due = _divides(config.log.every_steps, progress.step) or progress.step in (1, self._total)
        logged = self.state.stepper.logged_values() if due else {}
        if due and config.log.weight_norm:
            logged["weight_norm"] = self.state.weight_norm()
        measured = Measured(
            step, outcome.count, outcome.grad_norm, outcome.timings, outcome.squares
        )
        self.recorder.step({**line, **logged}, measured, self._total, due or bool(outcome.skipped))
        return line

    def _evaluation_due(self, step: Step) -> bool:
        every = self.config.eval.every_steps
        due = _divides(every, self.progress.step) if every else step.ends_epoch
        return bool(self.evaluator.sources and (due or self.progress.why_finished(self.config)))

    def _evaluate(self) -> None:
        progress, metric, self._evaluated = self.progress, self.config.eval.metric, True
        with self._between_steps(Column.EVALUATION), self.state.for_evaluation() as task:
            val, reports = self.evaluator.run(task)
        first_set = next(iter(self.evaluator.sources))
        score = val.get(metric, val.get(f"{first_set}/{metric}"))
        if not isinstance(score, int | float):
            self._save()
            raise SharedError(
                f"eval.metric={metric} is not among the scores ({', '.join(val)})."
                f"{suggestion(metric, val)}",
                exit_status=2,
            )
        progress.note_score(val, score)
        self.recorder.evaluation(progress.step, val, self._best(), reports)
        self.state.hooks.call("on_evaluation", progress, dict(val))

    def _best(self) -> dict[str, Any] | None:
        best = next(iter(self.progress.ranking(self.config)), None)
        return {"step": best, self.config.eval.metric: self.progress.scores[best]} if best else None

    def _save_due(self, step: Step) -> bool:
        rules, progress = self.config.checkpoint, self.progress
        if _divides(rules.every_steps, progress.step) or _divides(rules.keep_every, progress.step):
            return True
        if not rules.every_steps and step.ends_epoch:
            return True
        return progress.step in progress.scores and (
            not rules.every_steps
            or progress.step in progress.ranking(self.config)[: rules.keep_best]
        )

    def _save(self) -> None:
        with activity.long_phase("saving"), self._between_steps(Column.SAVING):
            self.state.hooks.call("on_checkpoint", self.progress)
            # That may have finished the run, which must not end without its scores.
            if self.progress.stopped_by and self.evaluator.sources and not self._evaluated:
                self._evaluate()
            self.state.compare_replicas()
            step = self.progress.step
            self.recorder.save(step, self.state.snapshot, self.progress.scores.get(step))
        self._saved_step, self._saved_time = step, time.monotonic()

    def _finish(self, pause: str | None) -> dict[str, Any]:
        progress, finished = self.progress, self.progress.why_finished(self.config)
        clock = self.state.stepper.clock
        if self._saved_step != progress.step:
            self._save()
        last = clock.last
        with activity.long_phase("saving"), self._between_steps(Column.SAVING):
            self.recorder.finish_saving()
            self.world.gather(None)
        clock.end_cycle()
        timings = np.array(self.world.gather([last, clock.last]))
        with activity.long_phase("saving"), self.world.together():
            summary = {
                "status": "finished" if finished else "paused",
                "reason": finished or pause,
                "step": progress.step,
                "epoch": progress.position.epoch,
                "weights_sha256": self.state.weights_sha256(),
                "val": progress.val,
                "best": self._best(),
                "skipped_steps": progress.skipped,
                "unreadable": progress.unreadable,
            }
            self.recorder.finish(summary, timings[:, 0], timings[:, 1])
        summary["world_size"] = self.world.size
        self.state.hooks.call("on_end", progress, dict(summary))
        return summary


def _divides(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0
