"""The fork server imports this, so its workers start with torch loaded and these hooks in place."""

import contextlib
import os
import sys
from typing import Any

import psutil

from hvdtrain.children import RANK_PID, skip_breakpoints


def _unless_rank_has_gone(*error: Any) -> None:
    """A worker that is still starting would add its traceback below a failed job's report."""
    with contextlib.suppress(psutil.NoSuchProcess):
        rank = psutil.Process(int(os.environ[RANK_PID]))
        # A dying process closes its pipes a moment before it is seen to be dead.
        psutil.wait_procs([rank], timeout=0.5)
        if rank.status() != psutil.STATUS_ZOMBIE:
            sys.__excepthook__(*error)


sys.excepthook = _unless_rank_has_gone
skip_breakpoints()  # before a user's module can import pdb's own set_trace

import hvdtrain.data.loader  # noqa: E402, F401 - after the hook, since this takes seconds
