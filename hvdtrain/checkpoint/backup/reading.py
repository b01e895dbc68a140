"""Read a mirror from a command such as `status` or `eval`."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hvdtrain.checkpoint.backup.link import as_place_error
from hvdtrain.checkpoint.lineage import Holdings
from hvdtrain.config.urls import is_url, url_problem
from hvdtrain.errors import JobError, UsageError

if TYPE_CHECKING:
    from hvdtrain.checkpoint.backup.mirror import Mirror

MARKER = "mirror.json"


def is_mirror(place: str) -> bool:
    return is_url(place) or os.path.exists(os.path.join(os.path.expanduser(place), MARKER))


@contextlib.contextmanager
def reading_mirror(url: str) -> Iterator[tuple["Mirror", Holdings]]:
    """Give a mirror and what it holds. Any failure of the storage becomes one message."""
    from hvdtrain.checkpoint.backup.mirror import Mirror

    if problem := url_problem("The mirror", url):
        raise UsageError(problem)
    holdings = None
    try:
        mirror = Mirror(url)
        if not (holdings := mirror.look()).identity.id:
            raise UsageError(f"{url} holds no mirror of a run. Use the run's checkpoint.mirror.")
        yield mirror, holdings
    except Exception as error:
        if holdings and isinstance(error, JobError):
            raise
        failure = as_place_error(error)
        remedy, status = (
            ("Check the URL and your permissions.", 2) if failure.lasting else ("Try again.", 1)
        )
        raise JobError(f"{url} cannot be read: {failure}. {remedy}", status) from None
