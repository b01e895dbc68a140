"""The schema as text, for --help, the manual and suggestions."""

import textwrap
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from hvdtrain.config.schema import Config, Section


def keys(section: Section | None = None, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yield each key with its default and its meaning."""
    section = section or Config()
    for item in fields(section):
        value = getattr(section, item.name)
        if isinstance(value, Section):
            yield from keys(value, f"{prefix}{item.name}.")
        else:
            choices = item.metadata["choices"]
            listed = f" ({', '.join(choices)})" if choices else ""
            yield f"{prefix}{item.name}", value, item.metadata["meaning"] + listed


def key_names() -> list[str]:
    return [key for key, _, _ in keys()]


def is_text_key(key: str) -> bool:
    *parents, name = key.split(".")
    section: Any = Config()
    for part in parents:
        section = getattr(section, part, None)
    declared = fields(section) if isinstance(section, Section) else ()
    return any(item.name == name and item.type in (str, str | None) for item in declared)


def key_lines() -> list[str]:
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 32, break_on_hyphens=False)
    return [wrapper.fill(f"  {key:28}  {meaning.replace('`', '')}") for key, _, meaning in keys()]
