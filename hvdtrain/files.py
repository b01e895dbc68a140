"""Writing files so that a crash leaves the old content or the new, and where caches go."""

import contextlib
import hashlib
import json
import math
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO


def cache_folder() -> Path:
    """Return the folder for things that can be made again."""
    if chosen := os.environ.get("HVDTRAIN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdtrain"


def short_hash(*facts: Any) -> str:
    """Return a name for plain values, the same in every process."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def sync(path: Path) -> None:
    """Force a file's content, or a folder's names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a file to write, which takes the place of `path` once it is whole."""
    staging = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with staging.open("wb") as file:
            yield file
        sync(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def replace_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(
            content.encode(errors="surrogateescape") if isinstance(content, str) else content
        )


def write_texts(folder: Path, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(folder / name, text)


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, which has no NaN or infinity: they become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent) + "\n"
