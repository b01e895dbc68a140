"""Writing files so that a crash leaves the old content or the new, and where caches go."""

import contextlib
import errno
import functools
import hashlib
import json
import math
import os
import secrets
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

_WRITE_REMEDIES = {
    errno.ENOSPC: "Free some space there.",
    errno.EDQUOT: "Delete some files there, or have your quota raised.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another file system.",
    errno.EROFS: "Mount that disk for writing; look in dmesg for why it is read-only.",
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Check its owner and permissions."),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Too many files are open: see ulimit -n."),
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.EEXIST), "Check that path."),
}


def write_remedy(error: BaseException) -> str:
    """Return what to do about a write that has failed."""
    if isinstance(error, MemoryError):
        return "The host's memory ran out."
    return _WRITE_REMEDIES.get(getattr(error, "errno", 0), "Check that disk and its mount.")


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


def append_whole(file: BinaryIO, record: bytes) -> None:
    """Append to an unbuffered file, so that a full disk leaves all of the record or none."""
    size, written = os.fstat(file.fileno()).st_size, 0
    try:
        while written < len(record):  # after a short write, the next one says why
            written += file.write(record[written:])
    except OSError:
        if written:
            file.truncate(size)
        raise


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, target)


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


@functools.cache
def is_users_module(name: str) -> bool:
    """Is it the user's own code, and not a library's or ours?"""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_library = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return name == "__main__" or bool(file and not is_library and not name.startswith("hvdtrain."))
