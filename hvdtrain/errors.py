"""Failures that are shown as a message, with no traceback."""

import errno


class JobError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1

    def __init__(self, message: str, exit_status: int | None = None) -> None:
        super().__init__(message)
        self.exit_status = exit_status or self.exit_status


class ReportedError(JobError):
    """A failure that the user has been shown already."""


class UsageError(JobError):
    """A wrong config, dataset or cluster: running it again cannot help."""

    exit_status = 2


class InstallError(UsageError):
    """A process cannot join a job at all, so it does not wait for the other ranks to report."""


class FetchError(JobError):
    """A remote file cannot be had. Skipping its examples would change the result."""


LESS_MEMORY = (
    "Set batch.split=auto, or a larger number: it runs each microbatch in pieces, and keeps the "
    "global batch and the learning rate. Or try train.precision=bf16. If the model itself is too "
    "large, set train.shard=optimizer or weights; hvdtrain plan shows the memory that each needs."
)
NO_COLLECTIVES = (
    "A task sees one microbatch at a time, and hvdtrain does all communication between ranks. "
    "Give sums to loss, self.log and statistics, and it adds them up. For a loss over all ranks' "
    "examples, as with in-batch negatives, give the task embed(batch) and joint_loss(embedded) in "
    "place of loss."
)


# A report that ends with this is the cluster's fault, so a repeat of it is restarted too.
MAY_PASS = "This may be temporary. Run the job again; hvdtrain launch does so by itself."

_TRANSIENT = {
    *(errno.ESTALE, errno.EIO, errno.EAGAIN, errno.EBUSY, errno.EREMOTEIO, errno.ENOTCONN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}


def is_transient(error: BaseException | None) -> bool:
    """Is this, or what it was raised from, a fault of a disk or network that may go away?"""
    for _ in range(20):  # a chain may be a ring
        if isinstance(error, ConnectionError | TimeoutError):
            return True
        if isinstance(error, OSError) and error.errno in _TRANSIENT:
            return True
        error = error.__cause__ or error.__context__ if error else None
    return False


def file_error(problem: str, remedy: str, error: BaseException) -> JobError:
    """Return the error for a file that cannot be used: the user's to mend, unless it may pass."""
    if is_transient(error):
        return JobError(f"{problem} {MAY_PASS}")
    return UsageError(f"{problem} {remedy}")


def is_out_of_memory(error: BaseException | str) -> bool:
    said = any(
        words in str(error) for words in ("out of memory", "allocate memory", "Memory ran out")
    )
    return said or isinstance(error, MemoryError)


# The `status` in the summary of a job that ended without an error.
ENDED_WELL = ("finished", "paused")
