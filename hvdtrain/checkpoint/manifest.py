"""A checkpoint's files and their manifest. This needs no torch, so `status` and uploads use it."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hvdtrain.errors import UsageError
from hvdtrain.files import short_hash

# Format 2 leaves out frozen weights. Every other checkpoint is still written as format 1.
WHOLE, VERSION = 1, 2
MANIFEST = "manifest.json"
WEIGHTS, TENSORS, STATE = FILES = ("model.safetensors", "state.safetensors", "state.json")

Manifest = dict[str, Any]
Files = dict[str, Path]


class DamagedError(Exception):
    """The files are not what was written."""


def parse_manifest(content: bytes, where: object) -> Manifest:
    try:
        manifest = json.loads(content)
        if manifest["format"] > VERSION:
            raise UsageError(
                f"{where} has format {manifest['format']}, and this hvdtrain reads up to "
                f"{VERSION}. Upgrade hvdtrain."
            )
        if sorted(manifest["sha256"]) != sorted(FILES) or type(manifest["step"]) is not int:
            raise ValueError("it lists other files")
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{MANIFEST} cannot be read ({error})") from error
    return manifest


def read_manifest(folder: Path) -> Manifest:
    try:
        return parse_manifest((folder / MANIFEST).read_bytes(), folder)
    except FileNotFoundError as error:
        raise DamagedError(f"{MANIFEST} is missing") from error


def digest(manifest: Manifest) -> str:
    """Return a name for this very checkpoint, which no other of the same step has."""
    return short_hash(json.dumps(manifest, sort_keys=True))[:10]


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[tuple[Manifest, Files]]:
    """Give the manifest, and paths to the files that stay good if the folder is pruned."""
    with contextlib.ExitStack() as stack:

        def held(path: Path, name: str) -> Path:
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError as error:
                raise DamagedError(f"{name} is missing") from error
            stack.callback(os.close, descriptor)
            return Path(os.path.realpath("/proc/self"), "fd", str(descriptor))

        inside = held(folder, "the folder")
        manifest = parse_manifest(held(inside / MANIFEST, MANIFEST).read_bytes(), folder)
        yield manifest, {name: held(inside / name, name) for name in FILES}


def verify(
    manifest: Manifest, files: Files, on_progress: Callable[[], None] = lambda: None
) -> None:
    for name, expected in manifest["sha256"].items():
        if sha256(files[name], on_progress) != expected:
            raise DamagedError(f"{name} does not match its checksum")


def sha256(path: Path, on_progress: Callable[[], None] = lambda: None) -> str:
    total = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**22):
            total.update(block)
            on_progress()
    return total.hexdigest()
