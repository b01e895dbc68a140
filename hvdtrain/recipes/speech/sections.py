"""Read a section of a speech config into its dataclass."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from hvdtrain import UsageError
from hvdtrain.recipes.settings import SettingError, check_section
from hvdtrain.text import suggestion

T = TypeVar("T")


def section(kind: type[T], node: Mapping[str, Any] | None, name: str) -> T:
    """`name` is the section's full key. The dataclass checks its own values."""
    known = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    check_section(name, node, f"{known[0]}=...")
    for key in node or {}:
        if key not in known:
            hint = suggestion(key, known) or f" It has {', '.join(known)}."
            raise UsageError(f"{name}.{key} is not a key.{hint}")
    try:
        return kind(**{key: value for key, value in (node or {}).items() if value is not None})
    except SettingError as error:
        raise UsageError(f"{name}.{error}") from error
