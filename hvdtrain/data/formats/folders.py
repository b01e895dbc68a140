"""List folders in one order, without the files that systems leave in them."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hvdtrain.text import plural, some

log = logging.getLogger(__name__)

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries by name, without hidden files and the like."""
    with os.scandir(folder) as listing:
        wanted = (e for e in listing if e.name[0] != "." and e.name.lower() not in _CLUTTER)
        return sorted(wanted, key=lambda entry: entry.name)


def walk(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    for entry in entries(folder):
        yield from walk(entry.path) if entry.is_dir() else [entry]


def files_in(paths: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    """Return the named files, and those in the named folders that have one of `suffixes`."""
    files = []
    for path in paths:
        if os.path.isdir(path):
            found = [entry.path for entry in walk(path)]
            files += [file for file in found if file.lower().endswith(suffixes)]
            if others := [file for file in found if not file.lower().endswith(suffixes)]:
                log.warning(
                    f"Left out of {path} because of their suffix: {plural(len(others), 'file')} "
                    f"({some(others, 3)}). To include one, give its own path."
                )
        else:
            os.stat(path)
            files.append(path)
    return files
