"""Put a training run together from its config. This is the one place that knows every part."""

import contextlib
import functools
import logging
import shlex
import sys
from dataclasses import replace
from typing import Any

import torch

from hvdtrain.activity import activity
from hvdtrain.checkpoint.checkpointer import Checkpointer
from hvdtrain.checkpoint.replicas import broadcast_state
from hvdtrain.checkpoint.run_folder import PROFILE, STOP, RunFolder
from hvdtrain.cli.job import Job
from hvdtrain.cli.startup import Data, open_data, set_up_rank
from hvdtrain.config.schema import Config
from hvdtrain.data.loader import load
from hvdtrain.data.plan import Position
from hvdtrain.data.prefetcher import Prefetcher
from hvdtrain.distributed import compilers, preflight
from hvdtrain.distributed.watchdog.heartbeat import Failure
from hvdtrain.errors import LESS_MEMORY, UsageError, is_out_of_memory
from hvdtrain.hook import Run
from hvdtrain.monitor import first_screen
from hvdtrain.monitor.clock import Clock
from hvdtrain.monitor.profiling import Profiler
from hvdtrain.monitor.recorder import FolderRecorder, Recorder
from hvdtrain.task import Task
from hvdtrain.training.assignment import Balancer
from hvdtrain.training.evaluation import Evaluator
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.layer_flags import FrozenParameters, LayersInEvalMode
from hvdtrain.training.loop import Loop
from hvdtrain.training.metrics import StepMetrics
from hvdtrain.training.model import build_task, checkpoint_bytes, describe_task, load_weights
from hvdtrain.training.objective import Objective
from hvdtrain.training.optim.ema import Ema
from hvdtrain.training.optim.loss_scale import LossScale
from hvdtrain.training.optim.lr_schedule import LrSchedule
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel import build_parallel
from hvdtrain.training.parallel.buffers import Buffers
from hvdtrain.training.progress import Progress
from hvdtrain.training.requests import RequestPoller
from hvdtrain.training.resume import ResumeInfo, resumed_progress, start_or_restore
from hvdtrain.training.skipped_steps import SkipReporter
from hvdtrain.training.starting_weights import load_starting_weights
from hvdtrain.training.state import TrainingState
from hvdtrain.training.step import TrainStep
from hvdtrain.training.stream import StepStream
from hvdtrain.training.triggers import Triggers
from hvdtrain.training.utilization import check_utilization
from hvdtrain.training.weight_noise import WeightNoise

log = logging.getLogger(__name__)

# How long a failed job waits for a checkpoint that is being written.
_LAST_WRITE_SECONDS = 5


def train(job: Job, config: Config) -> dict[str, Any]:
    """Start or resume the run in `config.run.dir`. Returns its summary."""
    activity.reset()
    summary = Assembly(job, config).build_loop().run()
    job.cleanup.close()
    return summary


class Assembly:
    """Work that may fail on some ranks is in `world.fail_together()`; collectives are not."""

    def __init__(self, job: Job, config: Config) -> None:
        assert config.run.dir
        self.job, self.world, self.config = job, job.world, config
        self.folder = RunFolder(config.run.dir)
        self.recorder = FolderRecorder(self.folder, job.console) if job.console else Recorder()
        job.record_failure = self.recorder.fail
        preflight.check_launch(self.world, config.cluster, shlex.join(sys.argv[1:]))
        self.placements, self.loader_options = set_up_rank(self.world, config)
        self.device = self.loader_options.device
        self.on_gpu = self.device.type == "cuda"
        if config.train.compile:
            with self.world.fail_together():
                compilers.check_compile(self.on_gpu)

    def build_loop(self) -> Loop:
        world, config = self.world, self.config
        checkpointer = self._checkpointer()
        saved = checkpointer.open()
        resumed = ResumeInfo.read(saved, world) if saved else None
        data = open_data(world, config, resumed.metadata if resumed else {})
        progress = self._progress(data, resumed)
        task = self._task(data, resumed)
        with world.fail_together():
            loop = self._loop(task, data, progress, checkpointer)
        start_or_restore(loop.state, loop.hooks, resumed, config.model)
        # Where shapes repeat, the search for the fastest kernel pays.
        fixed_shapes = data.plan.sizes is None
        torch.backends.cudnn.benchmark = self.on_gpu and fixed_shapes and not config.train.exact
        with world.fail_together():
            self._probe_memory(loop.train_step, data, progress)
        self._begin(loop, data)
        return loop

    def _checkpointer(self) -> Checkpointer:
        config, cleanup = self.config, self.job.cleanup
        mixed_hardware = len({placement.hardware for placement in self.placements}) > 1
        checkpointer = Checkpointer(
            self.world,
            self.folder,
            config.checkpoint,
            config.eval,
            repair_replicas=mixed_hardware and not config.train.exact,
            on_saved=self.recorder.checkpoint,
        )
        # Last in, first out. A failure is recorded before these, while the folder is still ours.
        for callback in (self.folder.release, self.recorder.close, checkpointer.wait):
            cleanup.callback(callback)
        return checkpointer

    def _progress(self, data: Data, resumed: ResumeInfo | None) -> Progress:
        world, config, plan = self.world, self.config, data.plan
        with world.fail_together():
            if resumed:
                progress = resumed_progress(resumed, config, data.fingerprints, plan, world.size)
            else:
                progress = Progress(Position(config.batch.microbatches_per_step(world.size)))
            per_step = progress.position.per_step
            check_utilization(per_step, len(plan.epoch(0)), world.size, config.batch)
            digest = plan.digest(progress.position) if world.size > 1 else ""
        preflight.check_plan(world, digest)
        return progress

    def _task(self, data: Data, resumed: ResumeInfo | None) -> Task:
        with self.world.fail_together():
            task = build_task(self.config, data.metadata, self.device)
            if self.config.train.init_from and not resumed and self.world.rank == 0:
                load_starting_weights(task, self.config.train)
        if resumed:
            load_weights(task, resumed.saved, self.world, self.device)
        else:
            broadcast_state(self.world, task.state_dict())
        return task

    def _loop(self, task: Task, data: Data, progress: Progress, checkpointer: Checkpointer) -> Loop:
        world, config, train = self.world, self.config, self.config.train
        per_step, per_epoch = progress.position.per_step, len(data.plan.epoch(0))
        schedule = LrSchedule.of(config, per_step, data.train.length, per_epoch)
        train_step = self._train_step(task, schedule)
        folder = self.folder.path if world.rank == 0 else None
        run = Run(task, config.to_dict(), folder)
        hooks = Hooks(config.hooks, run, progress, config.seed, world, self.device)
        stream = self._stream(data, progress)
        sizes = ", ".join(f"{s.where} {s.length:,}" for s in (data.train, *data.val.values()))
        log.info(f"Examples: {sizes}\n{describe_task(task, train)}\n{schedule.describe()}")
        return Loop(
            world=world,
            progress=progress,
            stream=stream,
            train_step=train_step,
            triggers=Triggers(train, config.eval, config.checkpoint, has_val=bool(data.val)),
            request_poller=RequestPoller(
                self.job.signals,
                folder and folder / STOP,
                train.max_minutes,
                config.checkpoint.every_minutes,
            ),
            skips=SkipReporter(
                world, data.train, train, config.optim.skip_norm, config.loader.max_unreadable
            ),
            metrics=StepMetrics(config.log, task, train_step, stream, self.recorder),
            hooks=hooks,
            evaluator=Evaluator(
                data.val, world, self.loader_options, config.batch, train.precision
            ),
            state=self._state(task, data, progress, train_step, hooks),
            checkpointer=checkpointer,
            recorder=self.recorder,
            profiler=Profiler(config.profile, world, self.on_gpu, folder and folder / PROFILE),
        )

    def _train_step(self, task: Task, schedule: LrSchedule) -> TrainStep:
        world, config, train = self.world, self.config, self.config.train
        parallel = build_parallel(task, config.sync, train, world, self.on_gpu)
        buffers = Buffers(task, world, train.exact)
        return TrainStep(
            world=world,
            device=self.device,
            objective=Objective(task, train, config.seed, world, self.device, parallel, buffers),
            parallel=parallel,
            buffers=buffers,
            optimizer=ScheduledOptimizer(task, config.optim, schedule, config.seed),
            loss_scale=LossScale(enabled=train.precision == "fp16"),
            ema=Ema(task, train.ema_decay) if train.ema_decay else None,
            weight_noise=WeightNoise(task, train, schedule, config.seed),
            clock=Clock(self.device, world),
        )

    def _stream(self, data: Data, progress: Progress) -> StepStream:
        world, config, options = self.world, self.config, self.loader_options
        # What the busiest loader has in its workers, the prefetcher's one, and the one in use.
        lookahead = max(each.workers for each in self.placements) * options.prefetch + 2
        skip_unreadable = config.loader.max_unreadable > 0
        return StepStream(
            data.plan,
            config.train.max_steps,
            progress,
            Balancer(world.size, config.batch.deal == "speed", lookahead),
            world.rank,
            lambda mine: Prefetcher(load(data.train, mine, options, skip_unreadable), self.device),
        )

    def _state(
        self, task: Task, data: Data, progress: Progress, train_step: TrainStep, hooks: Hooks
    ) -> TrainingState:
        return TrainingState(
            task,
            self.device,
            constants={
                "config": self.config.to_dict(),
                "metadata": data.metadata,
                "fingerprints": data.fingerprints,
            },
            parts={
                "progress": progress,
                # Before the optimizer's state is allocated, there is room to receive its copy.
                "average": train_step.ema,
                "optimizer": train_step.optimizer,
                "loss_scale": train_step.loss_scale,
                "sync": train_step.parallel,
                "hooks": hooks,
                "frozen": FrozenParameters(task),
                "in_eval_mode": LayersInEvalMode(task),
            },
            large=("average", "optimizer", "sync"),
        )

    def _probe_memory(self, train_step: TrainStep, data: Data, progress: Progress) -> None:
        """Try the largest and the longest microbatch now, not hours into the run."""
        if data.plan.sizes is None:
            return  # all are alike, so the first step will tell
        epoch, options = data.plan.epoch(progress.epoch), replace(self.loader_options, workers=0)
        hardest = [epoch[number] for number in dict.fromkeys([int(epoch.costs.argmax()), 0])]
        try:
            for loaded in load(data.train, hardest, options, skip_unreadable=True):
                if loaded.batch is not None:
                    train_step.probe_memory(loaded)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            message = f"The largest microbatch does not fit in memory. {LESS_MEMORY}"
            raise UsageError(message) from error

    def _begin(self, loop: Loop, data: Data) -> None:
        """Write to the run folder, now that every check has passed."""
        config, progress = self.config, loop.progress
        size = checkpoint_bytes(loop.state.task, loop.train_step.optimizer, config)
        run_id = loop.checkpointer.begin(loop.stream.total_steps(progress), size, bool(data.val))
        with self.world.fail_together():
            environment = first_screen.environment(self.world, self.placements)
            per_step, unit = progress.position.per_step, data.train.size_unit(config.batch)
            self.recorder.begin(config, environment, progress.step, per_step, unit)
            start = f"resumes after step {progress.step:,}" if progress.step else "new"
            log.info(f"Run folder: {self.folder} ({start})")
        self.job.record_failure = functools.partial(self._record_failure, loop.checkpointer, run_id)

    def _record_failure(self, checkpointer: Checkpointer, run_id: str, failure: Failure) -> None:
        self.recorder.fail(failure)
        checkpointer.wait(_LAST_WRITE_SECONDS)
        # Another rank reports only if rank 0 is lost, and may not be able to see its folder.
        with contextlib.suppress(Exception):
            if self.world.rank and self.folder.run_id == run_id:
                self.folder.note_failure(failure.report, vars(failure))
