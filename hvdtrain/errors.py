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
