"""A speech set's utterances, checked and then kept in the cache for all ranks to map."""

import hashlib
import io
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.files import replace_file, short_hash
from hvdtrain.recipes.speech.features import Features

# The columns of the table of examples.
OFFSET, LENGTH, SPEED, FRAMES = range(4)


@dataclass
class Utterance:
    """What a reader found. `source` is plain data, by which it will read the utterance again.

    `stored` describes features that came with it, and `fault` says why it has no audio.
    `text_fault` says why its transcript does not match its sound.
    """

    id: str
    text: str | None
    seconds: float = 0
    source: Any = None
    fault: str | None = None
    stored: Features | None = None
    text_fault: str | None = None


class Index:
    """`place` names the newest index of a set. Its files are named for their content."""

    def __init__(self, place: Path) -> None:
        self.place = place

    def __reduce__(self) -> Any:
        # A loader worker maps the same files, even if another job has indexed the set anew.
        return Index, (self.place,), {"facts": self.facts}

    def write(
        self,
        examples: list[tuple[Utterance, int, int]],
        features: dict[str, Any],
        vocabulary: dict[str, Any],
    ) -> None:
        """Keep (utterance, speed's number, frames) for each example."""
        rows, table, content, last = bytearray(), [], hashlib.sha256(), None
        for utterance, speed, frames in examples:
            if utterance is not last:
                last, start = utterance, len(rows)
                rows += json.dumps([last.id, last.text, last.seconds, last.source]).encode()
                content.update(ascii((last.id, last.text)).encode())
            table.append((start, len(rows) - start, speed, frames))
        array, entries = io.BytesIO(), vocabulary["entries"]
        np.save(array, np.array(table, np.int64))
        parts = {".rows": bytes(rows), ".npy": array.getvalue(), ".vocabulary": entries}
        name = short_hash([hashlib.sha256(part).hexdigest() for part in parts.values()])
        for suffix, part in parts.items():
            if not (file := self.place.with_name(name + suffix)).exists():
                replace_file(file, part)
        content.update(entries)
        self.facts = {
            "name": name,
            "fingerprint": content.hexdigest(),
            "features": features,
            "vocabulary": {**vocabulary, "entries": None},
        }
        replace_file(self.place, json.dumps(self.facts))
        vars(self).pop("table", None)

    @cached_property
    def facts(self) -> dict[str, Any]:
        return json.loads(self.place.read_bytes())

    def file(self, suffix: str) -> Path:
        return self.place.with_name(self.facts["name"] + suffix)

    @cached_property
    def table(self) -> np.ndarray:
        return np.asarray(np.load(self.file(".npy"), mmap_mode="r"))

    def vocabulary(self) -> dict[str, Any]:
        return {**self.facts["vocabulary"], "entries": self.file(".vocabulary").read_bytes()}

    def __getitem__(self, example: int) -> Utterance:
        offset, length = self.table[example, :SPEED].tolist()
        return Utterance(*json.loads(read_at(self.file(".rows"), offset, length)))


def read_at(file: str | Path, offset: int, length: int) -> bytes:
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)
