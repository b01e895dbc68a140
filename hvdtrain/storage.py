"""Open the file system of an fsspec URL."""

import os
from typing import Any

from hvdtrain.errors import UsageError


def file_system(url: str) -> tuple[Any, str]:
    """Return it, and the URL's path in it. An error's message goes on from the URL's name."""
    import fsspec

    try:
        # Other jobs write there too, so no listing may be cached.
        system, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        remedy = "pip install s3fs" if url.startswith("s3") else str(error)
        raise UsageError(f"its file system is not installed: {remedy}") from error
    except ValueError as error:
        raise UsageError(f"fsspec does not take that URL: {error}") from error
    if "s3a" in system.protocol:
        # s3fs's tries multiply botocore's, and by default an outage takes a minute to show.
        system.retries = 2
        os.environ.setdefault("AWS_MAX_ATTEMPTS", "2")
    return system, path
