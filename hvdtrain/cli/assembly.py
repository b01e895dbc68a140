"""Put a training run together from its config. This is the one place that knows every part."""

import contextlib
import functools
import gc
import logging
import shlex
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hvdtrain.activity import activity
from hvdtrain.adapter import has_hooks
from hvdtrain.checkpoint.checkpointer import Checkpointer
from hvdtrain.checkpoint.run_folder import PROFILE, STOP, SUMMARY, RunFolder
from hvdtrain.cli.job import Job
from hvdtrain.cli.model_setup import ModelSetup
from hvdtrain.cli.startup import Data, open_data, set_up_rank
from hvdtrain.cli.step_setup import StepSetup, state_of_phase
from hvdtrain.cli.way_back import way_back
from hvdtrain.config.schema import Config
from hvdtrain.data.fetcher import Fetcher
from hvdtrain.data.loader import load
from hvdtrain.data.plan import Plan, Position
from hvdtrain.data.prefetcher import Prefetcher
from hvdtrain.distributed import compilers, preflight
from hvdtrain.distributed.watchdog.heartbeat import Failure
from hvdtrain.hook import Run
from hvdtrain.monitor import first_screen
from hvdtrain.monitor.job_record import JobRecord, code_folders
from hvdtrain.monitor.profiling import Profiler, check_timeline
from hvdtrain.monitor.recorder import FolderRecorder, Recorder, Start
from hvdtrain.task import Task
from hvdtrain.training.assignment import Balancer
from hvdtrain.training.divergence import DivergenceGuard
from hvdtrain.training.evaluation import Evaluator
from hvdtrain.training.frozen_base import FrozenBase
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.layer_flags import FrozenParameters, LayersInEvalMode
from hvdtrain.training.loop import Loop
from hvdtrain.training.metrics import StepMetrics
from hvdtrain.training.mixing import MixtureProgress, continue_plan
from hvdtrain.training.model import checkpoint_bytes, describe_task, flops_per_unit
from hvdtrain.training.optim.adopted import AdoptedOptimizer
from hvdtrain.training.parallel.placing import Model
from hvdtrain.training.phases import describe_phases, fit_phases
from hvdtrain.training.progress import Progress
from hvdtrain.training.reference import Reference
from hvdtrain.training.rehearsal.examples import read_sample
from hvdtrain.training.rehearsal.habits import coarse_weights
from hvdtrain.training.rehearsal.memory import MemoryProbe, describe_split, split_after
from hvdtrain.training.rehearsal.rehearsal import Rehearsal
from hvdtrain.training.rehearsal.saving import rehearse_save
from hvdtrain.training.rehearsal.stage import Stage
from hvdtrain.training.requests import RequestPoller
from hvdtrain.training.resume import (
    PlanDigest,
    ResumeInfo,
    RunLength,
    check_labels,
    resumed_progress,
    settings_digest,
    start_or_restore,
)
from hvdtrain.training.saving import Saver
from hvdtrain.training.skipped_steps import SkipReporter
from hvdtrain.training.source_files import source_digests, warn_of_changed_sources
from hvdtrain.training.state import TrainingState, kind_of
from hvdtrain.training.step import TrainStep
from hvdtrain.training.stream import StepStream
from hvdtrain.training.task_media import MediaInterval
from hvdtrain.training.triggers import Triggers
from hvdtrain.training.utilization import check_utilization

log = logging.getLogger(__name__)


def train(job: Job, config: Config, in_sweep: bool = False) -> dict[str, Any]:
    """Start or resume the run in `config.run.dir`. Returns its summary."""
    activity.reset()
    loop = Assembly(job, config).build_loop()
    for each in loop.train_step.phases:
        each.objective.shares_errors = in_sweep and job.world.size > 1
    summary = loop.run()
    job.cleanup.close()
    return summary


class Assembly:
    """Work that may fail on some ranks is in `world.fail_together()`; collectives are not."""

    def __init__(self, job: Job, config: Config) -> None:
        assert config.run.dir
        self.job, self.world, self.config = job, job.world, config
        self.folder = RunFolder(config.run.dir)
        self.recorder = Recorder()
        if job.console:
            code = job.code_at(code_folders(config), config.log.diff)
            self.recorder = FolderRecorder(self.folder, job.console, config, JobRecord(code))
        self._media_interval = MediaInterval(config.log.media_every_steps)
        job.record_failure = self.recorder.fail
        gc.collect()  # cycles hold the model and optimizer of this process's last run
        preflight.check_launch(self.world, config.cluster, shlex.join(sys.argv[1:]))
        self.placements, self.loader_options = set_up_rank(self.world, config)
        self.device = self.loader_options.device
        self.on_gpu = self.device.type == "cuda"
        self.reference: Reference = {}
        self._own_folder = self.folder.path if self.world.rank == 0 else None
        mixed_hardware = len({placement.hardware for placement in self.placements}) > 1
        self._repairs_replicas = mixed_hardware and not config.train.exact
        with self.world.fail_together():
            check_timeline(config.profile, self.world)
            if config.train.compile:
                compilers.check_compile(self.on_gpu)

    def build_loop(self) -> Loop:
        world, config = self.world, self.config
        checkpointer = self._checkpointer()
        saved = checkpointer.open(config.run.resume_from, settings_digest(config))
        resumed = ResumeInfo.read(saved, world) if saved else None
        self.data = data = open_data(world, config, resumed.metadata if resumed else {})
        self._sample = read_sample(data.train, self.loader_options, world)
        drawn = continue_plan(data.plan, resumed)
        progress = self._progress(data, resumed)
        self._mixture = MixtureProgress.of(data.plan, progress, drawn)
        self._length = RunLength.of(config.train.epochs, data.plan, progress, resumed)
        model = self._model(data, resumed)
        task, train_step = model.task, self._train_step(model, data, progress)
        with world.fail_together():
            hooks = self._hooks(task, train_step, progress)
            state = self._state(task, data, progress, train_step, hooks)
        if resumed:
            warn_of_changed_sources(resumed.sources, state.constants["sources"])
        start_or_restore(state, hooks, resumed, config)
        self._choose_split(state, train_step, data, progress, resumed)
        with world.fail_together():
            loop = self._loop(state, train_step, hooks, data, progress, checkpointer)
        loop.saver.guard.note_start()
        if not loop.triggers.why_finished(progress):
            self.warn_after_rehearsal(loop)
        # Where shapes repeat, the search for the fastest kernel pays.
        fixed_shapes = not data.plan.has_sizes
        torch.backends.cudnn.benchmark = self.on_gpu and fixed_shapes and not config.train.exact
        self._begin(loop, data)
        return loop

    def warn_after_rehearsal(self, loop: Loop) -> None:
        findings: list[str] = []
        try:
            self.rehearse(loop, findings)
        finally:
            for finding in dict.fromkeys(findings):
                log.warning(finding)

    def rehearse(self, loop: Loop, findings: list[str]) -> None:
        """Refuse what would fail later, and add to `findings` what would only be wrong."""
        train_step, progress = loop.train_step, loop.progress
        stage = self._stage(loop.state.task, train_step)
        findings += [*self._sample.findings, *rehearse_save(loop.state, self.world)]
        findings += coarse_weights(stage.task, train_step.main.optimizer.optimizer)
        of_step = [each.method for each in train_step.phases], train_step.weights_kept
        rehearsal = Rehearsal(stage, self.world, *of_step, not self._repairs_replicas, findings)
        step = next(self.data.plan.steps(progress.position))
        rehearsal.of_training(self.data.train, step, progress.position.per_step)
        rehearsal.of_evaluation(loop.evaluator, self.config.eval, is_first=not progress.val)
        rehearsal.of_adapter()

    def plan_to_follow(self) -> Plan:
        return self.data.plan

    def _stage(self, task: Task, train_step: TrainStep) -> Stage:
        return Stage(task, self.loader_options, self.config.train.precision, train_step.main.method)

    def _checkpointer(self) -> Checkpointer:
        checkpointer = Checkpointer(self.world, self.folder, self.config.checkpoint, self.recorder)
        # Last in, first out. A failure is recorded before these, while the folder is still ours.
        for callback in (self.folder.release, self.recorder.close, checkpointer.close):
            self.job.cleanup.callback(callback)
        return checkpointer

    def _progress(self, data: Data, resumed: ResumeInfo | None) -> Progress:
        world, config, plan = self.world, self.config, data.plan
        with world.fail_together():
            if resumed:
                progress = resumed_progress(resumed, config, data.fingerprints, plan, world.size)
                check_labels(resumed, self._sample, config)
            else:
                progress = Progress(Position(config.batch.microbatches_per_step(world.size)))
            per_step = progress.position.per_step
            check_utilization(per_step, len(plan.epoch(0)), world.size, config.batch)
            digest = plan.digest(progress.position) if world.size > 1 else ""
        preflight.check_plan(world, digest)
        return progress

    def _model(self, data: Data, resumed: ResumeInfo | None) -> Model:
        setup = ModelSetup(self.world, self.config, self.loader_options)
        model = setup.placed(data, self.placements, self.job.cleanup)
        self._base = FrozenBase.of(model.task, model.layout)
        self.reference = setup.load(self._base, data, resumed, self.reference)
        return model

    def _hooks(self, task: Task, train_step: TrainStep, progress: Progress) -> Hooks:
        config, optimizer = self.config, train_step.main.optimizer.optimizer
        run = Run(task, config.to_dict(), self._own_folder, optimizer=optimizer)
        run.optimizers = {e.name: e.optimizer.optimizer for e in train_step.phases if e.name}
        around = self.recorder, train_step.check_untouched, train_step.as_if_whole
        return Hooks(config.hooks, run, progress, config.seed, self.world, self.device, *around)

    def _loop(
        self,
        state: TrainingState,
        train_step: TrainStep,
        hooks: Hooks,
        data: Data,
        progress: Progress,
        checkpointer: Checkpointer,
    ) -> Loop:
        world, config, train = self.world, self.config, self.config.train
        task, folder, stage = state.task, self._own_folder, self._stage(state.task, train_step)
        stream = self._stream(data, progress, train_step.repeats_batches)
        has_own = isinstance(train_step.main.optimizer, AdoptedOptimizer)
        words = functools.partial(way_back, self.job, config, has_own, str(self.folder.path))
        guard = DivergenceGuard(world, stage, data.train, checkpointer, self.recorder, words)
        # Under sync=local each rank has an optimizer of its own.
        compared = ("average", "optimizer") if config.sync.method != "local" else ()
        repairs = self._repairs_replicas, compared
        hears_stop = folder or checkpointer.backups.keeps_copy
        evaluator = Evaluator(data.val, world, self.loader_options, config)
        self.job.cleanup.callback(evaluator.close)
        return Loop(
            world=world,
            progress=progress,
            stream=stream,
            fetcher=Fetcher(
                data.train, stream.ahead(), progress.step + 1, config.batch.shard_window
            ),
            train_step=train_step,
            triggers=Triggers(train, config.eval, config.checkpoint, has_val=bool(data.val)),
            request_poller=RequestPoller(
                self.job.signals,
                self.folder.path / STOP if hears_stop else None,
                train.max_minutes,
                config.checkpoint.every_minutes,
                checkpointer.keep_folder,
            ),
            skips=SkipReporter(
                world,
                data.train,
                train,
                {each.name: each.optimizer.skip_norm for each in train_step.phases},
                config.loader.max_unreadable,
                guard.advice,
            ),
            metrics=StepMetrics(config.log, task, train_step, stream, self.recorder, self._mixture),
            hooks=hooks,
            evaluator=evaluator,
            state=state,
            checkpointer=checkpointer,
            saver=Saver(world, state, self._base, checkpointer, guard, config.eval, *repairs),
            recorder=self.recorder,
            profiler=Profiler(config.profile, world, self.on_gpu, folder and folder / PROFILE),
        )

    def _train_step(self, model: Model, data: Data, progress: Progress) -> TrainStep:
        world, config, task = self.world, self.config, model.task
        steps, per_step = config.train.max_steps or self._length.steps, progress.position.per_step
        with world.fail_together():
            phases = fit_phases(task, config, data.plan, per_step, steps)
        sizes = ", ".join(f"{s.length:,} in {s.where}" for s in (data.train, *data.val.values()))
        log.info(
            f"Examples: {sizes}\n{describe_task(task, config.train)}\n{describe_phases(phases)}"
        )
        warnings = (each.schedule.accumulation_warning(world.size) for each in phases)
        if warning := next(filter(None, warnings), None):
            log.warning(warning)
        fixed = () if has_hooks(task, config) else self._base.names  # a hook may thaw them
        setup = StepSetup(world, config, self.loader_options, model, fixed, progress)
        train_step = setup.build(phases, self.job.cleanup)
        for each in train_step.phases:
            each.objective.media_interval = self._media_interval
        return train_step

    def _stream(self, data: Data, progress: Progress, repeats: bool) -> StepStream:
        world, config, options = self.world, self.config, self.loader_options
        # What the busiest loader has in its workers, the prefetcher's one, and the one in use.
        lookahead = max(each.workers for each in self.placements) * options.prefetch + 2
        skip_unreadable = config.loader.max_unreadable > 0
        return StepStream(
            self.plan_to_follow(),
            config.train.max_steps,
            progress,
            Balancer(world.size, config.batch.deal == "speed", lookahead),
            world.rank,
            lambda mine: Prefetcher(
                load(data.train, mine, options, skip_unreadable, repeats), self.device
            ),
        )

    def _state(
        self, task: Task, data: Data, progress: Progress, train_step: TrainStep, hooks: Hooks
    ) -> TrainingState:
        by_phase = [(each.parallel.layout, state_of_phase(each)) for each in train_step.phases]
        of_phases = {name: part for _, parts in by_phase for name, part in parts.items()}
        return TrainingState(
            task,
            self.device,
            constants={
                "config": self.config.to_dict(),
                "metadata": data.metadata,
                "fingerprints": data.fingerprints,
                "labels": self._sample.labels,
                "length": vars(self._length),
                "sources": source_digests(self.config),
                **({"reference": self.reference} if self.reference else {}),
            },
            parts={
                "progress": progress,
                # Before the optimizer's state is allocated, there is room to receive its copy.
                "average": train_step.average,
                **of_phases,
                "plan": PlanDigest(data.plan, progress),
                **({"mixture": self._mixture} if self._mixture else {}),
                "hooks": hooks,
                "media": self._media_interval,
                "frozen": FrozenParameters(task),
                "in_eval_mode": LayersInEvalMode(task),
            },
            large=("average", *(n for n in of_phases if kind_of(n) in ("optimizer", "sync"))),
            layout=train_step.main.parallel.layout,
            layouts={name: layout for layout, parts in by_phase for name in parts},
        )

    def _choose_split(
        self,
        state: TrainingState,
        train_step: TrainStep,
        data: Data,
        progress: Progress,
        resumed: ResumeInfo | None,
    ) -> None:
        world, split, plan = self.world, self.config.batch.split, data.plan
        before, hardest = resumed.split if resumed else None, plan.hardest(progress.epoch)
        probe = MemoryProbe(state.task, train_step, data.train, hardest, self.loader_options)
        if split == "auto":
            with world.fail_together():
                earlier = split_after(self.folder.read(SUMMARY)) if world.rank == 0 else 1
            least = max(before or 1, *world.allgather(earlier))
            with world.fail_together():
                most = int(np.diff(plan.epoch(progress.epoch).bounds).max())
                split = probe.find_split(least, most)
            split = max(world.allgather(split))
        elif plan.has_sizes:  # otherwise all are alike, and the first step will tell
            with world.fail_together():
                probe.require_fit(split)
        describe_split(state.task, split, before, self.config.train.exact)
        state.constants["split"] = split
        self.loader_options = replace(self.loader_options, split=split)

    def _begin(self, loop: Loop, data: Data) -> None:
        """Write to the run folder, now that every check has passed."""
        config, progress = self.config, loop.progress
        optimizers = [each.optimizer for each in loop.train_step.phases]
        size = checkpoint_bytes(loop.state.task, optimizers, config)
        checkpointer, steps = loop.checkpointer, loop.stream.total_steps(progress)
        run_id = checkpointer.begin(progress.step, steps, size, bool(data.val))
        with self.world.fail_together():
            environment = first_screen.environment(self.world, self.placements)
            shape = progress.position.per_step, self.loader_options.split, data.train.length
            unit = data.train.size_unit(config.batch)
            scores = progress.val, loop.best(), progress.evaluation_due
            flops = flops_per_unit(loop.state.task, data.plan, progress.epoch) if unit else None
            begun = Start(
                progress.step, *shape, unit, *scores, flops, loop.train_step.repeats_batches
            )
            self.recorder.begin(config, environment, begun)
            start = f"resumes after step {progress.step:,}" if progress.step else "new"
            log.info(f"Run folder: {self.folder} ({start})")
            checkpointer.note_good(progress.good_until)
            checkpointer.backups.start(progress.good_until)
        self.job.record_failure = functools.partial(self._record_failure, checkpointer, run_id)

    def _record_failure(self, checkpointer: Checkpointer, run_id: str, failure: Failure) -> None:
        self.recorder.fail(failure)
        checkpointer.hurry()
        # Another rank reports only if rank 0 is lost, and may not be able to see its folder.
        with contextlib.suppress(Exception):
            if self.world.rank and self.folder.run_id == run_id:
                self.folder.note_failure(failure.report, vars(failure))
