"""Read a node of a speech config into its dataclass."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from hvdtrain import UsageError
from hvdtrain.text import suggestion

T = TypeVar("T")


def settings(kind: type[T], node: Mapping[str, Any] | None, name: str) -> T:
    """A dataclass refuses a value by raising ValueError with what it wants."""
    known = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    if not isinstance(node, Mapping | None):
        raise UsageError(f"{name} is {node!r}, but is a section. Set its keys: {', '.join(known)}.")
    for key in node or {}:
        if key not in known:
            hint = suggestion(key, known) or f" It has {', '.join(known)}."
            raise UsageError(f"{name}.{key} is not a key.{hint}")
    try:
        return kind(**{key: value for key, value in (node or {}).items() if value is not None})
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name}={dict(node or {})} cannot be used: {error}.") from error
