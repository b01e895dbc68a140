"""Tell the arguments that say where files are from those that say how to treat them.

A class declares its own in `path_arguments`. For the rest, a rule guesses from name and value.
"""

import os
from typing import Any

from hvdtrain.config.schema import flatten, within
from hvdtrain.config.targets import accepts, locate, parameters, path_declaration
from hvdtrain.errors import UsageError

_PATH_WORDS = ("path", "paths", "root", "dir", "folder", "file", "files", "cache")


def is_path(tree: dict[str, Any], key: str, value: Any) -> bool:
    """Would `value` be a path, at this dotted key of `tree`?"""
    declared = is_declared_path(tree, key)
    return _looks_like_path(key, value) if declared is None else declared


def is_named_as_path(key: str) -> bool:
    """Is the key a path's, whatever its value? `max_files` and `per_file` may be counts."""
    return key.rpartition(".")[2] in ("path", "root", "dir", "folder")


def paths_in(tree: dict[str, Any]) -> list[str]:
    values = [value for key, value in flatten(tree).items() if is_path(tree, key, value)]
    return [item for value in values for item in _items(value) if item and isinstance(item, str)]


def is_declared_path(tree: dict[str, Any], key: str) -> bool | None:
    """Return what the nearest `_target_` above `key` says of it, or None if it says nothing."""
    if not (found := _nearest_target(tree, key)):
        return None
    name, argument = found
    try:
        target = locate(name, key)
        owner, declared = path_declaration(target)
    except UsageError:
        return None  # reported where the config is checked
    if owner is None or argument == "_args_" or f"{argument}?" in declared:
        return None
    if within(argument, declared):
        return True
    # A base class cannot speak for the arguments that a subclass adds.
    first = argument.partition(".")[0]
    is_owners = accepts(owner, first) if owner is target else first in parameters(owner)
    return False if is_owners else None


def _nearest_target(node: dict[str, Any], key: str) -> tuple[Any, str] | None:
    """Return the innermost `_target_` above `key`, and the rest of the key below it."""
    for name, child in node.items():
        is_above = isinstance(child, dict) and key.startswith(f"{name}.")
        if is_above and (found := _nearest_target(child, key.removeprefix(f"{name}."))):
            return found
    return (node["_target_"], key) if "_target_" in node else None


def _looks_like_path(key: str, value: Any) -> bool:
    items = _items(value)
    if not all(isinstance(item, str | None) for item in items):
        return False
    named = key.replace(".", "_").split("_")[-1] in _PATH_WORDS
    return named or any(item and "/" in item and os.path.exists(item) for item in items)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
