"""Put a training run together from its config."""

import contextlib
import logging
import shlex
import sys
from collections.abc import Iterator
from typing import Any

import torch

from hvdtrain.activity import activity
from hvdtrain.checkpoint.disk_space import check_disk_space, check_run_location
from hvdtrain.checkpoint.replicas import broadcast_state, share_snapshot
from hvdtrain.checkpoint.run_folder import PROFILE, RunFolder
from hvdtrain.cli.job import Job
from hvdtrain.config.schema import Config
from hvdtrain.data.loader import LoaderOptions
from hvdtrain.data.opening import open_source
from hvdtrain.data.plan import Position
from hvdtrain.data.source import Source
from hvdtrain.distributed import compilers, preflight
from hvdtrain.distributed.device import set_up_devices
from hvdtrain.distributed.placement import Placement
from hvdtrain.distributed.watchdog.heartbeat import Failure
from hvdtrain.distributed.world import World
from hvdtrain.errors import LESS_MEMORY, UsageError, is_out_of_memory
from hvdtrain.monitor import first_screen
from hvdtrain.monitor.profiling import Profiler
from hvdtrain.monitor.recorder import FolderRecorder, Recorder
from hvdtrain.training.balancer import Balancer
from hvdtrain.training.evaluation import Evaluator
from hvdtrain.training.hooks import Hooks
from hvdtrain.training.loop import Loop
from hvdtrain.training.model import build_task, describe_task, load_weights
from hvdtrain.training.optim.ema import Ema
from hvdtrain.training.optim.lr_schedule import LrSchedule
from hvdtrain.training.optim.optimizer import scaling_rule
from hvdtrain.training.progress import Progress
from hvdtrain.training.resume import resumed_progress, total_steps
from hvdtrain.training.starting_weights import load_starting_weights
from hvdtrain.training.state import TrainingState, checkpoint_bytes
from hvdtrain.training.step import Stepper

log = logging.getLogger(__name__)


def train(job: Job, config: Config) -> dict[str, Any]:
    """Start or resume the run in `config.run.dir`. Returns its summary."""
    assert config.run.dir
    activity.step = 0
    activity.enter("start-up", long_running=True)
    folder = RunFolder(config.run.dir)
    recorder = FolderRecorder(folder, job.console) if job.console else Recorder()
    job.record_failure = recorder.fail
    # A failure is recorded on the way out of the job, so after one the folder stays open.
    job.cleanup.callback(recorder.close)
    summary = _assemble(job, config, recorder, folder).run()
    job.cleanup.close()
    return summary


def set_up_rank(world: World, config: Config) -> tuple[list[Placement], LoaderOptions]:
    """Give every rank its device. Returns all placements, and how this rank loads data."""
    preflight.check_software(world)
    preflight.check_config(world, config)
    job_placement = set_up_devices(world, config)
    first_screen.show_cluster(world, job_placement.ranks)
    for line in job_placement.links:
        log.info(f"  {line}")
    for warning in job_placement.warnings + job_placement.link_warnings:
        log.warning(warning)
    placement = job_placement.ranks[world.rank]
    # An exact run must not depend on whether the rank or a worker did the loading.
    threads = placement.threads if config.train.exact else 1
    device = torch.device(placement.device)
    return job_placement.ranks, LoaderOptions(
        device,
        config.seed,
        placement.workers,
        config.loader.prefetch,
        threads,
        config.batch.keep_on_host,
    )


def open_val(world: World, config: Config, metadata: dict[str, Any]) -> dict[str, Source]:
    return {
        name: open_source(world, node, f"data.val.{name}".rstrip("."), config.seed, metadata)
        for name, node in config.val_nodes().items()
    }


def _assemble(job: Job, config: Config, recorder: Recorder, folder: RunFolder) -> Loop:
    world = job.world
    preflight.check_launch(world, config.cluster, shlex.join(sys.argv[1:]))
    placements, loader_options = set_up_rank(world, config)
    if config.train.compile:
        with world.together():
            compilers.check_compile(loader_options.device.type == "cuda")
    check_run_location(world, folder)
    with world.together():
        snapshot = recorder.open()
    snapshot = share_snapshot(world, snapshot)
    weights, saved = snapshot.unpack() if snapshot else (None, None)

    # A resumed run keeps its tokenizer and classes, whatever would be made of the data today.
    known = saved["metadata"] if saved else {}
    source = open_source(world, config.data["train"], "data.train", config.seed, known)
    with world.together():
        metadata = source.metadata()
    val = open_val(world, config, metadata)
    with world.together():
        fingerprints = {each.where: each.fingerprint() for each in (source, *val.values())}
    preflight.check_data(world, fingerprints)

    with world.together():
        plan = source.plan(config.batch, config.seed)
        plan.check_fits(source.where)
        evaluator = Evaluator(val, world, loader_options, config)
        if saved:
            progress = resumed_progress(saved, config, fingerprints, plan, world.size)
        else:
            progress = Progress(Position(config.batch.microbatches_per_step(world.size)))
        per_step, per_epoch = progress.position.per_step, len(plan.epoch(0))
        first_screen.check_utilization(per_step, per_epoch, world.size, config.batch)
        task = build_task(config, metadata, loader_options.device)
        if config.train.init_from and not saved and job.console:
            load_starting_weights(task, config.train)
    if weights is None:
        broadcast_state(world, task.state_dict())
    else:
        load_weights(task, weights, world, loader_options.device)

    with world.together():
        stepper = Stepper(task, world, loader_options.device, config)
        mixed = len({placement.hardware for placement in placements}) > 1
        hooks = Hooks(
            config, world, task, loader_options.device, folder.path if job.console else None
        )
        average = Ema(task, config.train.ema_decay) if config.train.ema_decay else None
        facts = (metadata, fingerprints, mixed)
        state = TrainingState(config, world, task, stepper, progress, *facts, hooks, average)
        rate = LrSchedule(config, per_step, scaling_rule(config.optim), source.length, per_epoch)
        sizes = ", ".join(f"{s.where} {s.length:,}" for s in (source, *val.values()))
        log.info(f"Examples: {sizes}\n{describe_task(task, config)}\n{rate.describe()}")
    state.start(saved)
    on_gpu = loader_options.device.type == "cuda"
    # Where shapes repeat, the search for the fastest kernel pays.
    torch.backends.cudnn.benchmark = on_gpu and plan.sizes is None and not config.train.exact
    reach = max(placement.workers for placement in placements) * config.loader.prefetch + 2
    balancer = Balancer(world.size, config.batch.deal == "speed", reach)
    profiler = Profiler(
        config.profile, world, on_gpu, folder.path / PROFILE if job.console else None
    )
    parts = (rate, balancer, state, evaluator, recorder, profiler, job.signals)
    loop = Loop(config, world, source, plan, loader_options, *parts)
    _begin(job, loop, folder, placements)
    return loop


def _begin(job: Job, loop: Loop, folder: RunFolder, placements: list[Placement]) -> None:
    """Make the last checks, and only then write to the run folder."""
    world, config, progress = job.world, loop.config, loop.progress
    with world.together(), _memory_check():
        loop.probe_memory()
    with world.together():
        if job.console:
            steps = total_steps(config, progress, loop.plan)
            size = checkpoint_bytes(loop.state.task, loop.state.stepper.optimizer, config)
            check_disk_space(folder, config.checkpoint, steps, size, bool(loop.evaluator.sources))
        environment = first_screen.environment(world, placements)
        unit = loop.source.size_unit(config.batch)
        run_id = loop.recorder.begin(config, environment, progress.step, loop.rate.per_step, unit)
        start = f"resumes after step {progress.step:,}" if progress.step else "new"
        log.info(f"Run folder: {folder} ({start})")
    run_id = world.share(run_id)
    if not job.console:
        job.record_failure = lambda failure: _stand_in(folder, run_id, failure)


@contextlib.contextmanager
def _memory_check() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(f"The largest microbatch does not fit in memory. {LESS_MEMORY}") from error


def _stand_in(folder: RunFolder, run_id: str | None, failure: Failure) -> None:
    """Keep the report of rank 0's death in its folder, if this rank can see that."""
    with contextlib.suppress(Exception):
        if folder.run_id == run_id:
            folder.note_failure(failure.report, vars(failure))
