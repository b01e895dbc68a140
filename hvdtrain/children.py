"""Helper processes that a rank starts: they leave signals to it, and never outlive it."""

import multiprocessing
import os
import signal
import threading
from multiprocessing import resource_tracker


def start_tracker_quietly() -> None:
    """Or each rank of a failed job would warn of leaked semaphores, below the real report."""
    before = os.environ.get("PYTHONWARNINGS", "")
    os.environ["PYTHONWARNINGS"] = "ignore"
    resource_tracker.ensure_running()
    os.environ["PYTHONWARNINGS"] = before


def follow_rank() -> None:
    """Call this first in the child."""
    # Launchers signal whole process groups, and stopping is the rank's decision.
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_rank, daemon=True).start()


def _exit_with_rank() -> None:
    # torch watches the parent, but that is the fork server, which lives while any worker does.
    rank = multiprocessing.parent_process()
    assert rank is not None
    rank.join()
    os._exit(1)
