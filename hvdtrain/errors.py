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
    "Set batch.split=auto, or a larger number: it runs each microbatch in pieces, and keeps the "
    "plan and the learning rate. Or try train.precision=bf16."
)
NO_COLLECTIVES = (
    "A task sees one microbatch at a time, and the engine does all the summing. Return sums from "
    "loss, self.log and statistics; for more negatives in a loss, raise batch.size."
)


def is_out_of_memory(error: BaseException | str) -> bool:
    said = any(
        words in str(error) for words in ("out of memory", "allocate memory", "Memory ran out")
    )
    return said or isinstance(error, MemoryError)
