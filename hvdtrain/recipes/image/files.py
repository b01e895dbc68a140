"""Finding image files, and reading unlabelled ones for prediction."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from hvdtrain.recipes.image.pixels import Pixels

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries by name, without hidden files and the like."""
    with os.scandir(folder) as listing:
        wanted = (e for e in listing if e.name[0] != "." and e.name.lower() not in _CLUTTER)
        return sorted(wanted, key=lambda entry: entry.name)


def walk(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    for entry in entries(folder):
        yield from walk(entry.path) if entry.is_dir() else [entry]


class ImageFiles:
    """Files of any name, and the images in folders, as they are treated in evaluation."""

    def __init__(self, paths: list[str], size: int, channels: int) -> None:
        self._pixels, self._files = Pixels(size, channels), []
        for path in paths:
            if os.path.isdir(path):
                self._files += [e.path for e in walk(path) if e.name.lower().endswith(SUFFIXES)]
            else:
                os.stat(path)
                self._files.append(path)

    def __len__(self) -> int:
        return len(self._files)

    def example_name(self, index: int) -> str:
        return self._files[index]

    def __getitem__(self, index: int) -> tuple[torch.Tensor]:
        return (self._pixels(Path(self._files[index]).read_bytes()),)
