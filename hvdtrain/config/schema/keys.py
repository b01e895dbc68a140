"""How a section declares its keys, and the keys' dotted names."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Section:
    """A group of keys. It is a plain dataclass; `checks.parse` validates what goes into it."""

    def conflicts(self) -> Iterable[str]:
        """Return what is wrong with these keys beyond their own types and limits."""
        return ()


def key(default: Any, meaning: str, choices: tuple[str, ...] = (), **limits: float) -> Any:
    """Declare a key. The limits are pydantic's `ge`, `gt` and `le`; on a list, for each item."""
    metadata = {"meaning": meaning, "choices": choices, "limits": limits}
    return field(default_factory=lambda: copy.copy(default), metadata=metadata)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a config tree's leaves by dotted key."""
    leaves = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            leaves.update(flatten(value, f"{prefix}{name}."))
        else:
            leaves[f"{prefix}{name}"] = value
    return leaves


def within(key: str, prefixes: Iterable[str]) -> bool:
    """Is a dotted name one of `prefixes`, or below one?"""
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)
