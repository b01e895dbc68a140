"""The schema as text, for --help and the manual."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from hvdtrain.config.schema import Config


def keys(section: Any = None, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yield each key with its default and its meaning."""
    section = section or Config()
    for item in fields(section):
        value = getattr(section, item.name)
        if is_dataclass(value):
            yield from keys(value, f"{prefix}{item.name}.")
        else:
            choices = item.metadata.get("choices")
            listed = f" ({', '.join(choices)})" if choices else ""
            yield f"{prefix}{item.name}", value, item.metadata["meaning"] + listed


def key_lines() -> list[str]:
    return [f"  {key:30}{meaning.replace('`', '')}" for key, _, meaning in keys()]
