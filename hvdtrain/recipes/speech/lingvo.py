"""Lingvo's TFRecords of features: uttid, transcript and frames."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
import torch

from hvdtrain.data.formats import tfrecord
from hvdtrain.data.formats.index import CorruptError, Format, ShardSet
from hvdtrain.recipes.speech.dataset import Speech
from hvdtrain.recipes.speech.features import Features
from hvdtrain.recipes.speech.index import Utterance

_STORED = Features("lingvo")


class LingvoRecords(Speech):
    """`path` is a folder, a glob or a brace range, here or at a URL."""

    @cached_property
    def shard_set(self) -> ShardSet:
        return ShardSet(self.paths, Format(_scan, tfrecord.has_header))

    def utterances(self) -> Iterator[Utterance]:
        shards = copy.copy(self.shard_set)  # whose transcripts need not stay in memory
        utterances = (utterance for each in shards.metadata for utterance in each)
        for number, (name, text) in enumerate(utterances):
            offset, length, frames = shards.rows[number].tolist()
            source = [
                str(shards.shard_of(number).path),
                offset,
                length,
                int(shards.shard_numbers[number]),
            ]
            yield Utterance(name, text, frames * _STORED.shift, source, "features only", _STORED)

    @cached_property
    def shards(self) -> list[int]:
        return [self._index[example].source[-1] for example in range(len(self))]

    def read_stored(self, utterance: Utterance) -> torch.Tensor:
        file, offset, length, number = utterance.source
        try:
            values = tfrecord.features(self.shard_set.shards[number].read(offset, length), offset)[
                "frames"
            ]
        except CorruptError as error:
            raise error.about(file) from None
        return torch.from_numpy(np.array(values, np.float32)).view(-1, _STORED.bins)


def _scan(file: BinaryIO) -> tuple[list[Any], list[Any]]:
    rows, utterances = [], []
    for offset, length, record in tfrecord.records(file):
        if (
            not record.get("uttid")
            or "frames" not in record
            or len(record["frames"]) % _STORED.bins
        ):
            raise LookupError(
                f"the record at offset {offset} is not in Lingvo's format: it needs uttid, and "
                f"frames of {_STORED.bins} values. It has {', '.join(sorted(record))}."
            )
        name, *texts = (
            v.decode(errors="replace") for v in (record["uttid"][0], *record.get("transcript", []))
        )
        rows.append((offset, length, len(record["frames"]) // _STORED.bins))
        utterances.append((name, " ".join(texts) if "transcript" in record else None))
    return rows, utterances
