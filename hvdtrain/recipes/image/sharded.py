"""Labelled images in TFRecord or WebDataset shards."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from hvdtrain import UsageError
from hvdtrain.data.formats import tar, tfrecord
from hvdtrain.data.formats.index import CorruptError, Format, ShardSet
from hvdtrain.recipes.image.dataset import ImageDataset
from hvdtrain.recipes.image.files import SUFFIXES
from hvdtrain.recipes.image.preprocessing import Levels, Preprocessing, Transform
from hvdtrain.text import some

OFFSET, LENGTH, LABEL, CHECKSUM = range(4)
_MOST_CLASSES = 10**7


class _Sharded(ImageDataset):
    def __init__(
        self, records: ShardSet, classes: Sequence[str] | int | None, first_label: int, *pixels: Any
    ) -> None:
        super().__init__(*pixels)
        self._records, self._classes, self._first = records, classes, first_label

    def prepare(self) -> None:
        self._records.prepare()

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def shards(self) -> np.ndarray:
        return self._records.shard_numbers

    def example_name(self, index: int) -> str:
        return self._records.name(index)

    def fingerprint(self) -> str:
        content = np.column_stack([self._labels, self._records.rows[:, CHECKSUM]])
        return hashlib.sha256(content.tobytes()).hexdigest()

    def class_names(self) -> list[str]:
        if isinstance(self._classes, Sequence):
            return list(map(str, self._classes))
        names = {label: name for each in self._records.metadata for label, name in each.items()}
        count = self._classes or int(self._labels.max()) + 1
        return [names.get(str(number + self._first), str(number)) for number in range(count)]

    @cached_property
    def _labels(self) -> np.ndarray:
        rows = self._records.rows
        labels = rows[:, LABEL] - self._first if len(rows) else np.zeros(0, np.int64)
        count = len(self._classes) if isinstance(self._classes, Sequence) else self._classes
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= (count or _MOST_CLASSES)))):
            raise UsageError(
                f"{self.example_name(wrong[0])} has the label {rows[wrong[0], LABEL]}, outside "
                f"{count or 'the'} classes from first_label={self._first}. Set data.first_label "
                "(ImageNet's TFRecords start at 1) or data.classes."
            )
        return labels

    def read(self, index: int) -> tuple[bytes, int]:
        try:
            return self._image(self._records.read(index), index), int(self._labels[index])
        except CorruptError as error:
            raise error.about(self._records.shard_of(index).path) from None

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
        records = ShardSet(path, Format(_scan_records, tfrecord.has_header, (image_key, label_key)))
        super().__init__(records, classes, first_label, image_size, channels, augment, flip, own)
        self._image_key = image_key

    def _image(self, record: bytes, index: int) -> bytes:
        return tfrecord.features(record, self._records.rows[index, OFFSET])[self._image_key][0]


class WebDatasetImages(_Sharded):
    """A sample is an image and a `cls` file, or a `json` file whose `label_key` is a number."""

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
        mean: Levels = None,
        std: Levels = None,
        transform: Transform = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> None:
        own = Preprocessing(mean, std, transform, as_bytes).following(preprocessing, "data.val")
        records = ShardSet(path, Format(_scan_tar, tar.has_header, (label_key,)))
        super().__init__(records, classes, first_label, image_size, channels, augment, flip, own)

    def _image(self, record: bytes, index: int) -> bytes:
        row = self._records.rows[index]
        if google_crc32c.value(record) != row[CHECKSUM]:
            raise CorruptError(row[OFFSET], "an image has changed since it was indexed")
        return record


def _scan_records(file: BinaryIO, image_key: str, label_key: str) -> tuple[list[Any], Any]:
    rows, names = [], {}
    for offset, length, features in tfrecord.records(file):
        for setting, key, kind in (("image_key", image_key, bytes), ("label_key", label_key, int)):
            if not isinstance(next(iter(features.get(key, [])), None), kind):
                raise LookupError(
                    f"the record at offset {offset} has no {kind.__name__} feature {key}. "
                    f"Set data.{setting} to one of {some(sorted(features), 20)}."
                )
        label = features[label_key][0]
        rows.append((offset, length, label, google_crc32c.value(features[image_key][0])))
        for name in features.get("image/class/text", [])[:1]:
            names[label] = name.decode(errors="replace")
    return rows, names


def _scan_tar(file: BinaryIO, label_key: str) -> tuple[list[Any], Any]:
    def read(place: tuple[int, int]) -> bytes:
        return os.pread(file.fileno(), place[1], place[0])

    rows = []
    for key, parts in tar.samples(file):
        image = next(
            (place for name, place in parts.items() if f".{name}".endswith(SUFFIXES)), None
        )
        try:
            if label_key in parts:
                label = int(read(parts[label_key]).decode("utf-8-sig"))
            else:
                label = int(json.loads(read(parts["json"]))[label_key])
        except (KeyError, TypeError, ValueError):
            label = None
        if image is None or label is None:
            raise LookupError(
                f"the sample {key} at offset {min(parts.values())[0]} has {some(parts)}, but needs "
                f"an image and a whole number in .{label_key} or under that key in .json. Set "
                "data.label_key, or write a sample's files one after another (tar --sort=name)."
            )
        rows.append((*image, label, google_crc32c.value(read(image))))
    return rows, {}
