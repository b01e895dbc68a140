"""How a job tells `hvdtrain launch` of a failure: one line of JSON on standard error.

At start-up there is no run folder to record it in, and the rank may be on another host.
"""

import contextlib
import hashlib
import json
import os
import sys
from dataclasses import asdict, dataclass

from hvdtrain.distributed.watchdog.heartbeat import Failure
from hvdtrain.rank_label import unlabelled

# `launch` sets this variable, and keeps the line off the screen.
WANTED = "HVDTRAIN_FAILURE_NOTICE"
# It sets this one too when it restarts a run that has begun, which must not start afresh.
MUST_RESUME = "HVDTRAIN_MUST_RESUME"
_PREFIX = "hvdtrain-failure "


@dataclass(frozen=True)
class FailureNotice:
    """The fields of a `Failure` that a repeat would share, on whichever rank."""

    kind: str
    step: int
    phase: str
    exit_status: int
    cause_digest: str  # The cause itself may be of any length, and mpirun splits long lines.

    @classmethod
    def of(cls, failure: Failure) -> "FailureNotice":
        # The whole traceback tells two errors apart. The headline above it only names the rank.
        cause = ascii((failure.cause, failure.report.splitlines()[1:]))
        digest = hashlib.sha256(cause.encode()).hexdigest()[:16]
        return cls(failure.kind, failure.step, failure.phase, failure.exit_status, digest)


# From horovodrun's check of the hosts, before any rank has started.
HOST_UNREACHABLE = FailureNotice("unreachable", 0, "", 2, "")


def send(notice: FailureNotice) -> None:
    if WANTED in os.environ:
        with contextlib.suppress(OSError):
            unlabelled(sys.stderr).write(f"{_PREFIX}{json.dumps(asdict(notice))}\n")
            sys.stderr.flush()


def split_off(line: str) -> tuple[str, FailureNotice | None]:
    """Return what stands before a notice, such as an unfinished progress bar, and the notice."""
    before, prefix, fields = line.rpartition(_PREFIX)
    with contextlib.suppress(ValueError, TypeError):
        if prefix:
            return before, FailureNotice(**json.loads(fields))
    return line, None
