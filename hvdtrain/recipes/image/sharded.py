"""Labelled images in TFRecord or WebDataset shards."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import google_crc32c
import numpy as np

from hvdtrain import UsageError
from hvdtrain.data.formats import tar, tfrecord
from hvdtrain.data.formats.index import CorruptError, Format, ShardSet
from hvdtrain.recipes.image.dataset import ImageDataset
from hvdtrain.recipes.image.preprocessing import Levels, Preprocessing, Transform
from hvdtrain.recipes.image.records import CHECKSUM, LABEL, OFFSET, scan_tar, scan_tfrecord
from hvdtrain.recipes.settings import require
from hvdtrain.text import some

log = logging.getLogger(__name__)

_MOST_CLASSES = 10**7


class _Sharded(ImageDataset):
    def __init__(
        self, records: ShardSet, classes: Sequence[str] | int | None, first_label: int, *pixels: Any
    ) -> None:
        super().__init__(*pixels)
        if isinstance(classes, str) or not isinstance(classes, Sequence | None):
            is_count = isinstance(classes, Integral) and int(classes) > 0
            require(is_count, "data.classes", classes, "their number, or a list such as [cat,dog]")
        require(
            isinstance(first_label, Integral), "data.first_label", first_label, "a whole number"
        )
        self.shard_set, self._classes, self._first = records, classes, first_label

    def prepare(self) -> None:
        self.shard_set.prepare()

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def shards(self) -> np.ndarray:
        return self.shard_set.shard_numbers

    def example_name(self, index: int) -> str:
        return self.shard_set.name(index)

    def fingerprint(self) -> str:
        content = np.column_stack([self._labels, self.shard_set.rows[:, CHECKSUM]])
        return hashlib.sha256(content.tobytes()).hexdigest()

    def class_names(self) -> list[str]:
        if isinstance(self._classes, Sequence):
            return list(map(str, self._classes))
        names = self._noted("names")
        count = self._classes or int(self._labels.max()) + 1
        return [names.get(str(number + self._first), str(number)) for number in range(count)]

    def _noted(self, entry: str) -> dict[str, str]:
        return {k: v for notes in self.shard_set.metadata for k, v in notes.get(entry, {}).items()}

    def _check_names(self) -> None:
        """Refuse shards that number a class differently, as when each split sorts its own."""
        known = {int(label): name for label, name in self._noted("names").items()}
        if isinstance(self._classes, Sequence):
            known = dict(enumerate(map(str, self._classes), self._first))
        numbers: dict[str, list[int]] = {}  # ImageNet has two classes called crane
        for number, name in known.items():
            numbers.setdefault(name, []).append(number)
        for shard, notes in zip(self.shard_set.shards, self.shard_set.metadata, strict=True):
            for label, name in notes.get("names", {}).items():
                if int(label) not in numbers.get(name, [int(label)]):
                    raise UsageError(
                        f"{shard.path} gives the class {name} the label {label}, but the model's "
                        f"is {numbers[name][0]}. Write all shards with one numbering, or correct "
                        "data.classes or data.first_label."
                    )

    @cached_property
    def _labels(self) -> np.ndarray:
        rows = self.shard_set.rows
        labels = rows[:, LABEL] - self._first if len(rows) else np.zeros(0, np.int64)
        count = len(self._classes) if isinstance(self._classes, Sequence) else self._classes
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= (count or _MOST_CLASSES)))):
            raise UsageError(
                f"{self.example_name(wrong[0])} has the label {rows[wrong[0], LABEL]}, which is "
                f"outside {count or 'the'} classes that count from data.first_label={self._first}. "
                "Set data.first_label (ImageNet's TFRecords start at 1) or data.classes."
            )
        self._check_names()
        return labels

    def read(self, index: int) -> tuple[bytes, int]:
        try:
            return self._image(self.shard_set.read(index), index), int(self._labels[index])
        except CorruptError as error:
            raise error.about(self.shard_set.shard_of(index).path) from None

    def _image(self, record: bytes, index: int) -> bytes:
        raise NotImplementedError


class TFRecordImages(_Sharded):
    """Labels count from `first_label`. `classes` is their names or number, else as labelled."""

    path_arguments: tuple[str, ...] = ("path",)

    def __init__(
        self,
        path: str | Sequence[str],
        classes: Sequence[str] | int | None = None,
        first_label: int = 0,
        image_key: str = "image/encoded",
        label_key: str = "image/class/label",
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
        records = ShardSet(path, Format(scan_tfrecord, tfrecord.has_header, (image_key, label_key)))
        super().__init__(records, classes, first_label, image_size, channels, augment, flip, own)
        self._image_key = image_key

    def _image(self, record: bytes, index: int) -> bytes:
        return tfrecord.features(record, self.shard_set.rows[index, OFFSET])[self._image_key][0]


class WebDatasetImages(_Sharded):
    """A sample is an image and a `cls` file, or a `json` file whose `label_key` is a number.

    `image_key` is the image's suffix, such as `left.jpg`, where a sample has several.
    """

    path_arguments: tuple[str, ...] = ("path",)

    def __init__(
        self,
        path: str | Sequence[str],
        classes: Sequence[str] | int | None = None,
        first_label: int = 0,
        label_key: str = "cls",
        image_size: int | None = None,
        channels: int | None = None,
        augment: bool = False,
        flip: bool = True,
        as_bytes: bool = False,
        image_key: str | None = None,
        mean: Levels = None,
        std: Levels = None,
        transform: Transform = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> None:
        own = Preprocessing(mean, std, transform, as_bytes).following(preprocessing, "data.val")
        records = ShardSet(path, Format(scan_tar, tar.has_header, (image_key, label_key)))
        super().__init__(records, classes, first_label, image_size, channels, augment, flip, own)
        self._image_key = image_key

    @cached_property
    def _labels(self) -> np.ndarray:
        if len(kinds := self._noted("kinds")) > 1:
            raise UsageError(
                "The shards' samples name their images in different ways, such as "
                f"{some(kinds.values(), 2)}. Add the missing files, or give the images one suffix."
            )
        if (unused := self._noted("unused")) and not self._image_key:
            log.warning(
                f"In the shards, images such as {some(kinds.values())} are used, and files such as "
                f"{some(sorted(unused.values()), 4)} are not. Set data.image_key to choose another "
                "image, or to confirm this."
            )
        return super()._labels

    def _image(self, record: bytes, index: int) -> bytes:
        row = self.shard_set.rows[index]
        if google_crc32c.value(record) != row[CHECKSUM]:
            raise CorruptError(row[OFFSET], "an image has changed since it was indexed")
        return record
