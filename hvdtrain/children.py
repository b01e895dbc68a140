"""Helper processes that a rank starts: they leave signals to it, and never outlive it.

Launchers and terminals signal whole process groups, and stopping is the rank's decision.
"""

import contextlib
import fcntl
import itertools
import multiprocessing
import os
import pdb
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import ForkServerContext

from hvdtrain.rank_label import label_output, labelled_rank

_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
RANK_PID, _RANK = "HVDTRAIN_RANK_PID", "HVDTRAIN_RANK"
_skips = itertools.count()


@contextlib.contextmanager
def starting_helpers() -> Iterator[None]:
    """A process that is started in this block hears no signal until it calls `follow_rank`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        _start_tracker_quietly()
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # that has unblocked two
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_tracker_quietly() -> None:
    """Or each rank of a failed job would warn of leaked semaphores, below the real report."""
    before = os.environ.get("PYTHONWARNINGS", "")
    os.environ["PYTHONWARNINGS"] = "ignore"
    resource_tracker.ensure_running()
    os.environ["PYTHONWARNINGS"] = before


def fork_server() -> ForkServerContext:
    """Forking a process that has started MPI or CUDA is unsafe; this server has started neither."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hvdtrain.data.fork_server"])
    os.environ.update({RANK_PID: str(os.getpid()), _RANK: str(labelled_rank())})
    with starting_helpers():
        forkserver.ensure_running()
    return context


def process_pool(workers: int) -> ProcessPoolExecutor:
    """Return a pool for preparing data, with one thread in each process."""
    return ProcessPoolExecutor(workers, fork_server(), _start_pool_worker)


def _start_pool_worker() -> None:
    import torch

    torch.set_num_threads(1)
    follow_rank()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a broken pool ends its workers by that


def follow_rank() -> None:
    """Call this first in the child. From then on only SIGKILL, or the rank's end, ends it."""
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    # Not ignored, which the programs that a dataset starts would inherit.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    threading.Thread(target=_exit_with_rank, daemon=True).start()
    label_output(int(os.environ.get(_RANK, 0)))
    skip_breakpoints()


def skip_breakpoints() -> None:
    """A remote debugger that PYTHONBREAKPOINT names needs no terminal, and is left alone."""
    pdb.set_trace = _skip_breakpoint


def _skip_breakpoint(**_: object) -> None:
    caller = sys._getframe(1)
    if next(_skips) == 0 and _is_first_to_skip():
        print(
            f"Warning: The breakpoint at {caller.f_code.co_filename}:{caller.f_lineno} is skipped, "
            "because it is in a worker process, which has no terminal. To stop in a dataset, set "
            "loader.workers=0.",
            file=sys.stderr,
            flush=True,
        )


def _is_first_to_skip() -> bool:
    """One of a rank's workers speaks for all: the one that gets a lock, which it then keeps."""
    rank = multiprocessing.parent_process()
    try:
        fcntl.flock(
            os.open(f"/proc/{rank and rank.pid}", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _exit_with_rank() -> None:
    # torch watches the parent, but that is the fork server, which lives while any worker does.
    rank = multiprocessing.parent_process()
    assert rank is not None
    rank.join()
    os._exit(1)
