"""What the writers for experiment trackers share."""

import re
from typing import Any

from hvdtrain.config.schema import flatten
from hvdtrain.files import short_hash


def shared_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config by dotted key, without the parts that may hold credentials."""
    return {k: v for k, v in flatten(config).items() if not k.startswith(("cluster.env", "log."))}


def as_path(name: str) -> str:
    """Trackers make a file's path from a name. A hash keeps apart those that had to change."""
    parts = [re.sub(r"[^A-Za-z0-9_-]", "_", part) or "_" for part in name.split("/")]
    path = "/".join(parts)[:100].rstrip("/")
    return path if path == name else f"{path}-{short_hash(name)[:6]}"
