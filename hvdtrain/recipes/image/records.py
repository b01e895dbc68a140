"""Find each record's image and label in a shard, and note what else it holds."""

import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import google_crc32c

from hvdtrain.data.formats import tar, tfrecord
from hvdtrain.recipes.image.files import SUFFIXES
from hvdtrain.text import some

# The columns of an index.
OFFSET, LENGTH, LABEL, CHECKSUM = range(4)


def scan_tfrecord(file: BinaryIO, image_key: str, label_key: str) -> tuple[list[Any], Any]:
    rows, names = [], {}
    for offset, length, features in tfrecord.records(file):
        for setting, key, kind in (("image_key", image_key, bytes), ("label_key", label_key, int)):
            if not isinstance(next(iter(features.get(key, [])), None), kind):
                raise LookupError(
                    f"the record at offset {offset} has no {kind.__name__} feature {key}. "
                    f"Set data.{setting} to one of {some(sorted(features), 20)}."
                )
            if len(features[key]) > 1:
                raise LookupError(
                    f"the record at offset {offset} has {len(features[key])} values in {key}, but "
                    f"an example is one image with one label. Set data.{setting} to a feature "
                    "with one value, or write a dataset of your own."
                )
        label = features[label_key][0]
        rows.append((offset, length, label, google_crc32c.value(features[image_key][0])))
        for name in features.get("image/class/text", [])[:1]:
            names[label] = name.decode(errors="replace")
    return rows, {"names": names}


def scan_tar(file: BinaryIO, image_key: str | None, label_key: str) -> tuple[list[Any], Any]:
    def read(place: tuple[int, int]) -> bytes:
        return os.pread(file.fileno(), place[1], place[0])

    rows = []
    # One example of each kind of file that is not used, and of each that is trained on.
    unused: dict[str, str] = {}
    kinds: dict[str, str] = {}
    for key, parts in _samples(file, label_key.lower()):
        if set(parts) == {""}:  # such as a LICENSE
            unused.setdefault("", key)
            continue
        where = f"the sample {key} at offset {min(parts.values())[0]}"
        image = _image_suffix(parts, image_key, where)
        source = label_key.lower() if label_key.lower() in parts else "json"
        if image is None or source not in parts:
            raise LookupError(
                f"{where} has {some(f'.{suffix}' for suffix in parts)}, but needs an image and a "
                f"whole number in .{label_key} or under that key in .json. Set data.image_key or "
                "data.label_key, or write a sample's files one after another (tar --sort=name)."
            )
        label = _label(read(parts[source]), label_key if source == "json" else None)
        if label is None:
            raise LookupError(
                f"{key}.{source} has no whole number{f' under {label_key}' * (source == 'json')}. "
                "Number the classes, or set data.label_key to where their numbers are."
            )
        rows.append((*parts[image], label, google_crc32c.value(read(parts[image]))))
        kinds.setdefault(image.rpartition(".")[0], f"{key}.{image}")
        for suffix in parts.keys() - {image, source}:
            unused.setdefault(suffix, f"{key}.{suffix}")
    return rows, {"unused": unused, "kinds": kinds}


def _samples(file: BinaryIO, label_key: str) -> Iterator[tuple[str, tar.Parts]]:
    """Take `a.1.jpg` and `a.1.cls` for the sample `a.1`: its label shows where a name ends."""
    for key, parts in tar.samples(file):
        stems: set[str] = set()
        for label in (label_key, "json"):
            if label in parts or stems:
                break
            stems = {name.removesuffix(f".{label}") for name in parts if name.endswith(f".{label}")}
        split: dict[str, tar.Parts] = {}
        for name, place in parts.items():
            stem = name.rpartition(".")[0]
            while stem and stem not in stems:
                stem = stem.rpartition(".")[0]
            suffix = name.removeprefix(f"{stem}.") if stem else name
            split.setdefault(f"{key}.{stem}" if stem else key, {})[suffix] = place
        yield from split.items()


def _image_suffix(parts: tar.Parts, image_key: str | None, where: str) -> str | None:
    if image_key:
        return suffix if (suffix := image_key.lower().lstrip(".")) in parts else None
    images = [suffix for suffix in parts if f".{suffix}".endswith(SUFFIXES)]
    # Beside 1.jpg, a 1.depth.png is an annotation.
    images = [suffix for suffix in images if "." not in suffix] or images
    if len(images) > 1:
        raise LookupError(
            f"{where} has several images. Set data.image_key to one of {some(sorted(images))}."
        )
    return next(iter(images), None)


def _label(content: bytes, json_key: str | None) -> int | None:
    try:
        value = json.loads(content)[json_key] if json_key else content.decode("utf-8-sig")
        # int() would make 2 of 2.7.
        return int(value) if float(value).is_integer() and abs(int(value)) < 2**63 else None
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
