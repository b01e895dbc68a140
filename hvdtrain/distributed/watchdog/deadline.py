"""A time limit on joining the job, before the watchdog can exist."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

# A process, since MPI_Init holds the GIL. It leaves as soon as its input closes.
_GUARD = """
import os, select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(os.getppid(), 9)
"""


@contextlib.contextmanager
def deadline(seconds: float, message: str) -> Iterator[None]:
    """Print `message` and kill this process if the block takes longer than `seconds`."""
    command = [sys.executable, "-ISc", _GUARD, str(seconds), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield
