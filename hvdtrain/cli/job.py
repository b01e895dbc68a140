"""The life of one rank's process: join the world, watch it, and leave with one report."""

import bdb
import contextlib
import faulthandler
import functools
import importlib
import logging
import os
import shlex
import socket
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hvdtrain.activity import activity
from hvdtrain.config.schema import ClusterConfig
from hvdtrain.distributed import network, signals
from hvdtrain.distributed.advice import gpu_fault, with_advice
from hvdtrain.distributed.debugging.breakpoints import Breakpoints, intercepted
from hvdtrain.distributed.debugging.prompt import DebuggerQuit
from hvdtrain.distributed.inventory import number_gpus_as_nvidia_smi
from hvdtrain.distributed.launcher import Launcher, detect
from hvdtrain.distributed.watchdog.deadline import deadline
from hvdtrain.distributed.watchdog.heartbeat import DEATH_ADVICE, Failure, Limits
from hvdtrain.distributed.watchdog.watchers import Watchdog, start_watchdog
from hvdtrain.distributed.world import LinkError, SharedError, World
from hvdtrain.errors import InstallError, JobError, ReportedError, UsageError
from hvdtrain.garbage_collection import never_collected
from hvdtrain.launch import failure_notice
from hvdtrain.monitor.console import Console, showing
from hvdtrain.monitor.job_record import Code
from hvdtrain.rank_label import labelled_output, unlabelled, write_whole_lines

log = logging.getLogger(__name__)

_kept: list[World] = []
QUIT = (DebuggerQuit, bdb.BdbQuit)


@dataclass
class Job:
    """`console` is None except on rank 0. `record_failure` keeps a report in the run folder."""

    world: World
    console: Console | None
    signals: signals.Signals
    record_failure: Callable[[Failure], None] = field(default=lambda failure: None)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    # The command line's words for this run, if it came from one.
    arguments: list[str] | None = None
    code_at: Callable[[tuple[str, ...], bool], Code] = Code
    watchdog: Watchdog = field(init=False)
    breakpoints: Breakpoints = field(init=False)

    def set_limits(self, cluster: ClusterConfig) -> None:
        self.watchdog.limits = _limits(cluster)
        self.breakpoints.choose(cluster.debug_rank)

    def report(self, failure: Failure) -> None:
        if watchdog := getattr(self, "watchdog", None):  # it may report before its start is over
            failure = watchdog.with_gpu_facts(failure)
        failure_notice.send(failure_notice.FailureNotice.of(failure))
        if self.console:
            log.error(failure.report)
        else:
            unlabelled(sys.stderr).write(f"Error: {failure.report}\n")
            sys.stderr.flush()
        if watchdog:
            watchdog.note_shown(failure)
        self.record_failure(failure)
        if self.console:
            self.console.flush()


@contextlib.contextmanager
def as_a_rank() -> Iterator[None]:
    """Run users' code in this block, from its import on: it may print, or reach a breakpoint."""
    if detect().size > 1:
        write_whole_lines()
    with labelled_output(detect().rank), intercepted():
        yield


@contextlib.contextmanager
def joined(cluster: ClusterConfig, quiet_stdout: bool = False, stay: bool = False) -> Iterator[Job]:
    """Run a block as one rank of a job.

    With `quiet_stdout`, messages go to standard error. With `stay`, the ranks remain connected
    until the process ends, for the caller's next job.
    """
    launcher = detect()
    os.environ.update(cluster.variables())
    network.raise_limits()
    import_torch()
    activity.reset()
    faulthandler.enable(file=2)
    is_terminal = launcher.kind == "none" and sys.stderr.isatty()
    console = Console(is_terminal, quiet_stdout) if launcher.rank == 0 else None
    with showing(console), signals.listening() as seen, contextlib.ExitStack() as stack:
        world = _kept.pop() if _kept else _join(launcher, cluster.start_timeout)
        job = Job(world, console, seen)
        job.watchdog = start_watchdog(world, _limits(cluster), job.report, lambda: seen.terminated)
        stack.enter_context(as_a_rank())
        job.breakpoints = stack.enter_context(Breakpoints(world, job.watchdog, quiet_stdout))
        seen.is_held = job.breakpoints.is_held
        stack.callback(_leave, world, job.watchdog, stay)
        with job.cleanup, reporting(job):
            job.breakpoints.choose(cluster.debug_rank)
            world.connect()
            yield job


@contextlib.contextmanager
def reporting(job: Job) -> Iterator[None]:
    """Show a failure once. It is raised as a `ReportedError` if all ranks know of it."""
    watchdog = job.watchdog
    try:
        yield
    except ReportedError:
        raise
    except SharedError as error:
        failure = watchdog.describe(str(error), error.exit_status)
        failure.report = str(error)
        if job.console:
            job.report(failure)
        raise ReportedError(failure.report, failure.exit_status) from None
    except BaseException as error:  # a panic in a Rust library is no Exception
        status = error.exit_status if isinstance(error, JobError) else 1
        if isinstance(error, QUIT):
            status = UsageError.exit_status  # which `launch` does not restart
        if job.world.size == 1:
            failure = watchdog.describe(_explain(error), status)
            job.report(failure)
            raise ReportedError(failure.report, failure.exit_status) from error
        kinds = {type(each).__name__ for each in (error, error.__cause__)}
        if kinds & {"HorovodInternalError", LinkError.__name__} and not gpu_fault():
            time.sleep(3)  # usually the echo of another rank's death, which should be heard first
        watchdog.fail(_explain(error), status)


def import_torch() -> None:
    if "torch" in sys.modules:
        return
    try:
        with never_collected():
            importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise InstallError(
            f"torch does not load on {socket.gethostname()} ({error}). "
            f"Install it again for {sys.executable}, then run: hvdtrain setup"
        ) from error


@functools.cache
def import_for_optimizers() -> None:
    """The first optimizer imports torch's compiler. Let that happen before any model exists."""
    import torch

    number_gpus_as_nvidia_smi()  # the compiler may look for them
    with never_collected():
        torch.optim.SGD([torch.zeros(1)])


def _join(launcher: Launcher, seconds: float) -> World:
    if launcher.kind == "none":
        return World()
    if launcher.kind == "torchrun":
        raise UsageError(
            "hvdtrain runs on Horovod, not under torchrun. Start it with: "
            f"horovodrun -np {launcher.size} python -m hvdtrain {shlex.join(sys.argv[1:])}".rstrip()
        )
    from hvdtrain.distributed.horovod_world import GlooWorld, MpiWorld

    who = f"Rank {launcher.rank} ({socket.gethostname()})"
    if_late = (
        f"Error: {who} has waited {seconds:g} s for the other ranks to start "
        "(cluster.start_timeout). Run hvdtrain doctor to find the host."
    )
    if_dead = f"Error: {who} died while the ranks were connecting. {DEATH_ADVICE}"
    # Rank 0 speaks first; the launcher then ends the rest.
    with deadline(seconds + min(launcher.rank, 2) * 3, if_late, if_dead):
        return MpiWorld(launcher) if launcher.kind == "mpi" else GlooWorld()


def _limits(cluster: ClusterConfig) -> Limits:
    return Limits(cluster.hang_timeout, cluster.long_work_timeout)


def _leave(world: World, watchdog: Watchdog, stay: bool) -> None:
    # Nobody exits before rank 0 has spoken, since the launcher would then kill it.
    activity.switch("shutting down", activity.timer, long_running=True)
    world.allgather(None)
    watchdog.expect_goodbyes()
    world.allgather(None)
    if stay:
        _kept.append(world)
    else:
        world.close()
    watchdog.close()


def _explain(error: BaseException) -> str:
    if isinstance(error, JobError):
        return str(error)
    if isinstance(error, QUIT):
        return "The job was ended from the debugger. Steps since the last checkpoint are not saved."
    return with_advice(error)
