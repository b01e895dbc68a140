"""Tell what a run has changed from what its config has set, where both share one dict.

Only the changes go into a checkpoint, so settings always come from today's config.
"""

import copy
from collections.abc import Mapping
from typing import Any


def as_built(values: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `values`, as far as `changed` looks into them."""
    return {key: _copied(value) for key, value in values.items()}


def changed(values: Mapping[str, Any], built: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if k not in built or not _same(v, built[k])}


def _copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, dict):
        return as_built(value)
    return copy.deepcopy(value) if hasattr(value, "shape") else value


def _same(value: Any, built: Any) -> bool:
    if isinstance(value, list | tuple) and isinstance(built, list | tuple):
        return len(value) == len(built) and all(map(_same, value, built))
    if isinstance(value, dict) and isinstance(built, dict):
        return len(value) == len(built) and not changed(value, built)
    if hasattr(value, "shape") or hasattr(built, "shape"):
        return False  # comparing would wait for the device, and saving it costs nothing
    return value is built or value == built
