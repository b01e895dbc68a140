"""Images in a folder for each class."""

import hashlib
import io
import logging
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain import UsageError
from hvdtrain.data.formats.folders import entries, walk
from hvdtrain.files import cache_folder, replace_file
from hvdtrain.recipes.image.dataset import ImageDataset
from hvdtrain.recipes.image.files import SUFFIXES
from hvdtrain.recipes.image.preprocessing import Levels, Preprocessing, Transform
from hvdtrain.recipes.settings import require
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)


class ImageFolder(ImageDataset):
    """`path/CLASS/*`, at any depth. Labels follow `classes`, or else the sorted folder names."""

    path_arguments: tuple[str, ...] = ("path",)

    def __init__(
        self,
        path: str,
        classes: list[str] | None = None,
        image_size: int | None = None,
        channels: int | None = None,
        augment: bool = False,
        flip: bool = True,
        as_bytes: bool = False,
        mean: Levels = None,
        std: Levels = None,
        transform: Transform = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> None:
        own = Preprocessing(mean, std, transform, as_bytes).following(preprocessing, "data.val")
        super().__init__(image_size, channels, augment, flip, own)
        self._root = Path(path).expanduser()
        self._folders = [entry.name for entry in entries(self._root) if entry.is_dir()]
        if not self._folders:
            raise UsageError(f"{path} has no class folders. Put the images in {path}/CLASS/.")
        is_list = not isinstance(classes, str | int)
        require(is_list, "The dataset's classes", classes, "a list of folders, such as [cat,dog]")
        self._classes = self._folders if classes is None else list(map(str, classes))
        if unknown := [name for name in self._folders if name not in self._classes]:
            raise UsageError(
                f"{path} has classes that the model does not know: {some(unknown)}. "
                f"Rename or remove those folders; the classes are {some(self._classes)}."
            )

    def prepare(self) -> None:
        """List the files, once for all the ranks on this disk."""
        rows: list[tuple[bytes, int, int]] = []
        others = [entry.path for entry in entries(self._root) if not entry.is_dir()]
        for number, folder in enumerate(self._folders):
            before = len(rows)
            for entry in walk(self._root / folder):
                if entry.name.lower().endswith(SUFFIXES):
                    name = os.fsencode(entry.path[len(str(self._root / folder)) + 1 :])
                    rows.append((name, number, entry.stat().st_size if entry.is_file() else 0))
                else:
                    others.append(entry.path)
            if len(rows) == before:
                log.warning(f"The class folder {self._root / folder} has no images.")
        if others:
            count = plural(len(others), "file")
            log.warning(
                f"Left out of {self._root}: {count} ({some(others, 3)}). Only image files inside a "
                "class folder are used."
            )
        longest = max((len(row[0]) for row in rows), default=1)
        table = np.array(rows, [("name", f"S{longest}"), ("folder", "i4"), ("bytes", "i8")])
        content = io.BytesIO()
        np.save(content, table)
        self._index.parent.mkdir(parents=True, exist_ok=True)
        replace_file(self._index, content.getvalue())

    @cached_property
    def _index(self) -> Path:
        changed = [(self._root / folder).stat().st_mtime_ns for folder in self._folders]
        key = ascii((self._root.resolve(), self._folders, changed))
        return cache_folder() / "images" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy"

    @cached_property
    def _table(self) -> np.ndarray:
        if not self._index.exists():
            self.prepare()
        return np.load(self._index)

    @cached_property
    def _labels(self) -> list[int]:
        return [self._classes.index(folder) for folder in self._folders]

    def __len__(self) -> int:
        return len(self._table)

    def example_name(self, index: int) -> str:
        name, folder, _ = self._table[index].item()
        return os.path.join(self._root, self._folders[folder], os.fsdecode(name))

    def read(self, index: int) -> tuple[bytes, int]:
        with open(self.example_name(index), "rb") as file:
            return file.read(), self._labels[self._table["folder"][index]]

    def class_names(self) -> list[str]:
        return self._classes

    def fingerprint(self) -> str:
        columns = (self._table[name].tobytes() for name in ("folder", "bytes"))
        return hashlib.sha256(b"".join(columns) + ascii(self._folders).encode()).hexdigest()
