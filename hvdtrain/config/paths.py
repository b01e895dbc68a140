"""Tell the arguments that say where files are from those that say how to treat them."""

import os
from typing import Any

from hvdtrain.config.schema import flatten

_PATH_WORDS = ("path", "paths", "root", "dir", "folder", "file", "files", "cache")


def is_path(key: str, value: Any) -> bool:
    """Does this config key say where files are, as opposed to how to treat them?"""
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | None) for item in values):
        return False
    named = key.replace(".", "_").split("_")[-1] in _PATH_WORDS
    return named or any(item and "/" in item and os.path.exists(item) for item in values)


def paths_in(node: dict[str, Any]) -> list[str]:
    found = [value for key, value in flatten(node).items() if is_path(key, value)]
    return [path for v in found for path in (v if isinstance(v, list) else [v]) if path]
