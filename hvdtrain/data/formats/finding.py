"""Expand a dataset's path into its files, here or at a URL."""

import glob
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from braceexpand import braceexpand

from hvdtrain.config.urls import is_url
from hvdtrain.data.formats.remote import RemoteFile, list_remote
from hvdtrain.errors import UsageError
from hvdtrain.text import some

log = logging.getLogger(__name__)

File = Path | RemoteFile
# Given all files of a folder or glob, this returns those that hold the data.
Choice = Callable[[list[File]], list[File]]

_SIDECARS = (".json", ".txt", ".md", ".idx", ".index", ".csv", ".parquet", ".yaml", ".db", ".ini")


def without_sidecars(files: list[File]) -> list[File]:
    return [file for file in files if Path(file.name).suffix.lower() not in _SIDECARS]


def find_shards(paths: str | Sequence[str], choose: Choice = without_sidecars) -> list[File]:
    """Expand files, folders, globs and brace ranges such as train-{000..127}.tar, in order."""
    found = []
    for given in [paths] if isinstance(paths, str | Path) else paths:
        given = os.path.expanduser(str(given))
        for pattern in [given] if os.path.exists(given) else braceexpand(given):
            find = _remote if is_url(pattern) else _local
            if not (files := find(pattern, choose)):
                raise UsageError(f"No shard is at {pattern}. Check the path on every host.")
            found += files
    return found


def _remote(url: str, choose: Choice) -> list[File]:
    files, is_named = list_remote(url)
    return [*files] if is_named else choose([file for file in files if _is_shown(file)])


def _local(pattern: str, choose: Choice) -> list[File]:
    if os.path.isfile(pattern):
        return [Path(pattern)]
    files: list[File] = []
    for match in map(Path, [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))):
        inside = list(filter(_is_shown, sorted(match.iterdir()) if match.is_dir() else [match]))
        if folders := [each.name for each in inside if each.is_dir()]:
            log.warning(
                f"The folders in {match} are not searched for shards: {some(folders, 3)}. "
                f"To read them, add {match}/*/* to the path's list."
            )
        files += [each for each in inside if each.is_file() or not each.exists()]
    files = choose(files)
    if broken := [file for file in files if not os.path.exists(str(file))]:
        raise UsageError(
            f"The shard {broken[0]} is a link to a file that does not exist. Fix or remove the "
            "link."
        )
    return files


def _is_shown(file: File) -> bool:
    return file.name[0] not in "._"
