"""Failures that are shown as a message, with no traceback."""


class JobError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1

    def __init__(self, message: str, exit_status: int | None = None) -> None:
        super().__init__(message)
        self.exit_status = exit_status or self.exit_status


class ReportedError(JobError):
    """A failure that the user has been shown already."""


class UsageError(JobError):
    """A wrong config, data set or cluster: running it again cannot help."""

    exit_status = 2


class InstallError(UsageError):
    """A process cannot join a job at all, so it does not wait for the other ranks to report."""


LESS_MEMORY = (
    "Halve the microbatch's limit (batch.size, .max_tokens or .max_seconds) and double "
    "batch.per_step, or try train.precision=bf16."
)


def is_out_of_memory(error: BaseException) -> bool:
    said = any(words in str(error) for words in ("out of memory", "allocate memory"))
    return said or isinstance(error, MemoryError)
