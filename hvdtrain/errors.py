"""Failures that are shown as a message, with no traceback."""


class JobError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class UsageError(JobError):
    """A wrong config, data set or cluster: running it again cannot help."""

    exit_status = 2
