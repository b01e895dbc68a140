"""Parallel text as token ids, which are made once per disk and mapped into memory."""

import array
import hashlib
import itertools
import json
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from hvdtrain import UsageError
from hvdtrain.data.formats.records import read_plain
from hvdtrain.files import cache_folder, replace_file, replacing, short_hash
from hvdtrain.recipes.settings import check_count, check_limit, check_switch
from hvdtrain.recipes.translation.pairs import Pairs
from hvdtrain.recipes.translation.tokenizer import (
    UNK,
    Tokenizer,
    from_vocabulary,
    train_sentencepiece,
)
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)

LONGEST_SENTENCE = 1024
_VERSION = 3
_CHUNK = 20_000
_TOKENIZER_PAIRS = 500_000


class ParallelText:
    """`path` is a TSV or CSV file, or two aligned files.

    A `training` set makes the tokenizer, and leaves out empty pairs and those over `max_length`.
    Any other keeps every pair, for its score. With `raw_target` the target is only a reference.
    """

    path_arguments: tuple[str, ...] = ("path", "vocabulary")

    def __init__(
        self,
        path: str | Sequence[str],
        training: bool = False,
        pieces: int = 8000,
        vocabulary: str | None = None,
        language: str = "en",
        max_length: int = 100,
        raw_target: bool = False,
        encoding: str = "utf-8",
        columns: Sequence[int | str] | None = None,
        header: bool | None = None,
        tokenizer: Mapping[str, Any] | None = None,
    ) -> None:
        if not (vocabulary or tokenizer):
            check_count("data.train.pieces", pieces)
        if training:
            check_limit("data.train.max_length", max_length)
        check_switch("data.header", header)
        files = [path] if isinstance(path, str | Path) else path
        trained = [(tokenizer or {}).get(name) for name in ("sides", "places")]
        self._pairs = Pairs(
            tuple(map(os.path.expanduser, files)), encoding, columns, header, *trained
        )
        self._training, self._pieces, self._raw_target = training, pieces, raw_target
        self._longest = min(max_length, LONGEST_SENTENCE) if training else LONGEST_SENTENCE
        self._given = Tokenizer(tokenizer) if tokenizer else None
        self._listed = None
        if vocabulary and not tokenizer:
            self._listed = from_vocabulary(vocabulary, language, encoding).saved
        stamps = [(s.st_size, s.st_mtime_ns) for s in map(os.stat, self._pairs.files)]
        self._stamp = short_hash(
            _VERSION,
            list(map(os.path.realpath, self._pairs.files)),
            stamps,
            encoding,
            columns,
            header,
        )

    def __getstate__(self) -> dict[str, Any]:
        # A loader worker maps the files itself; pickling them would make a copy.
        return {
            name: value for name, value in vars(self).items() if not isinstance(value, np.ndarray)
        }

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._given:
            return self._given
        saved = self._listed or {"sentencepiece": self._sentencepiece()}
        # The sides' names and places travel with it, so that columns mean the same in later sets.
        next(iter(self._pairs), None)
        known = {"sides": self._pairs.sides, "places": self._pairs.places}
        return Tokenizer({**saved, **{name: value for name, value in known.items() if value}})

    def _sentencepiece(self) -> bytes:
        file = cache_folder() / "text" / f"{short_hash(self._stamp, self._pieces)}.model"
        if not file.exists():
            stride = -(-sum(1 for _ in self._pairs) // _TOKENIZER_PAIRS)
            if not stride:
                raise UsageError(f"{self._pairs.files[0]} has no sentence pairs. Check the path.")
            sample = [pair[1:] for pair in itertools.islice(self._pairs, 0, None, stride)]
            file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(file, train_sentencepiece(sample, self._pieces))
        return file.read_bytes()

    @cached_property
    def _place(self) -> Path:
        settings = (self._training, self._longest, self._raw_target)
        return cache_folder() / "text" / short_hash(self._stamp, self.tokenizer.saved, settings)

    def prepare(self) -> None:
        if not self._place.with_suffix(".json").exists():
            self._encode()
        facts, name = self._facts, self._pairs.files[0]
        for level, remark in facts["remarks"]:
            log.log(level, remark)
        for kind, reason in (("empty", "an empty side"), ("long", f"over {self._longest} tokens")):
            if count := facts[kind]["count"]:
                fate = "Left out" if self._training else "Scored as they are"
                log.warning(
                    f"{fate}: {plural(count, 'pair')} of {name} with {reason} "
                    f"(first at line {some(facts[kind]['lines'])})."
                )
        if facts["unknown"] > 0.05:
            log.warning(
                f"{facts['unknown']:.0%} of the tokens of {name} are not in the vocabulary."
            )
        if not self._training:
            self._check_references()

    def _check_references(self) -> None:
        lost = list(filter(None, self.tokenizer.unwritable(self._references)))
        if len(lost) > 0.05 * len(self):
            common = [repr(character) for character, _ in Counter("".join(lost)).most_common()]
            log.warning(
                f"The model's SentencePiece tokenizer cannot write {some(common)}, which "
                f"{len(lost) / len(self):.0%} of the references of {self._pairs.files[-1]} hold, "
                "so BLEU cannot reach 100. A new run learns them if its training targets have them."
            )

    def _encode(self) -> None:
        self._place.parent.mkdir(parents=True, exist_ok=True)
        rows, digest, total, unknown = array.array("q"), hashlib.sha256(), 0, 0
        odd: dict[str, list[int]] = {"empty": [], "long": []}
        pairs = iter(self._pairs)
        with replacing(self._place.with_suffix(".ids")) as file:
            while chunk := list(itertools.islice(pairs, _CHUNK)):
                numbers, sources, targets = map(list, zip(*chunk, strict=True))
                targets = [""] * len(chunk) if self._raw_target else targets
                ids = array.array("i")
                encoded = zip(numbers, *map(self.tokenizer.encode, (sources, targets)), strict=True)
                for number, source, target in encoded:
                    if self._keeps(number, len(source), len(target), odd):
                        rows.extend((total + len(ids), len(source), len(target), number))
                        ids.extend(source + target)
                file.write(ids)
                digest.update(ids)
                total, unknown = total + len(ids), unknown + ids.count(UNK)
        replace_file(self._place.with_suffix(".rows"), rows.tobytes())
        facts = {kind: {"count": len(lines), "lines": lines[:5]} for kind, lines in odd.items()}
        summary = {
            "pairs": len(rows) // 4,
            "sha256": digest.hexdigest(),
            "unknown": unknown / max(total, 1),
            "remarks": self._pairs.remarks,
        }
        replace_file(self._place.with_suffix(".json"), json.dumps(facts | summary))

    def _keeps(self, number: int, source: int, target: int, odd: dict[str, list[int]]) -> bool:
        empty = source == 2 or (target == 2 and not self._raw_target)
        long = max(source, target) > self._longest
        if long and not self._training:
            raise UsageError(_too_long(self._pairs.files[0], number))
        if empty or long:
            odd["empty" if empty else "long"].append(number)
        return not (self._training and (empty or long))

    @cached_property
    def _facts(self) -> dict[str, Any]:
        if not self._place.with_suffix(".json").exists():
            self._encode()
        return json.loads(self._place.with_suffix(".json").read_bytes())

    @cached_property
    def _rows(self) -> np.ndarray:
        """Each pair's start among the ids, its two lengths, and its line."""
        rows = np.memmap(self._place.with_suffix(".rows"), np.int64, "r", shape=(len(self), 4))
        return np.asarray(rows)

    @cached_property
    def _ids(self) -> np.ndarray:
        return np.asarray(np.memmap(self._place.with_suffix(".ids"), np.int32, "r"))

    @cached_property
    def _references(self) -> list[str]:
        return [
            text if self._raw_target else self.tokenizer.plain(text) for _, _, text in self._pairs
        ]

    @property
    def sizes(self) -> np.ndarray:
        return self._rows[:, 1:3]

    def __len__(self) -> int:
        return self._facts["pairs"]

    def __getitem__(self, index: int) -> dict[str, Any]:
        start, source, target, _ = self._rows[index].tolist()
        ids = torch.from_numpy(self._ids[start : start + source + target].astype(np.int64))
        example: dict[str, Any] = {"source": ids[:source]}
        if not self._raw_target:
            example["target"] = ids[source:]
        return example if self._training else {**example, "reference": self._references[index]}

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        return _padded(examples)

    def example_name(self, index: int) -> str:
        return f"{os.path.basename(self._pairs.files[0])}:{self._rows[index, 3]}"

    def fingerprint(self) -> str:
        return short_hash(self._facts["sha256"], self._raw_target and self._references)

    def metadata(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.saved}


class Sentences:
    """Every line of the files, even an empty one, so that translations line up with them."""

    named_results = False

    def __init__(self, files: list[str], tokenizer: Tokenizer) -> None:
        lines = [(file, n, line) for file in files for n, line in enumerate(read_plain(file), 1)]
        self._places = [(file, number) for file, number, _ in lines]
        self._ids = tokenizer.encode([line for _, _, line in lines]) if lines else []
        self.sizes = list(map(len, self._ids))
        for place, size in zip(self._places, self.sizes, strict=True):
            if size > LONGEST_SENTENCE:
                raise UsageError(_too_long(*place))
        unknown = [place for place, ids in zip(self._places, self._ids, strict=True) if UNK in ids]
        if unknown:
            log.warning(
                f"The tokenizer does not know all the text of {plural(len(unknown), 'line')}: "
                f"{some(('{}:{}'.format(*place) for place in unknown), 3)}."
            )
        if tabs := [f"{file}:{number}" for file, number, line in lines if "\t" in line.strip()]:
            log.warning(
                f"Lines with a tab are translated whole: {some(tabs, 3)}. "
                "Of a table, give only the source's column, as with cut -f1."
            )

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"source": torch.tensor(self._ids[index])}

    def example_name(self, index: int) -> str:
        return "{}:{}".format(*self._places[index])

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        return _padded(examples)


def _padded(examples: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {name: [example[name] for example in examples] for name in examples[0]}
    return {
        name: values if name == "reference" else pad_sequence(values, batch_first=True)
        for name, values in columns.items()
    }


def _too_long(file: str, line: int) -> str:
    return f"{file}, line {line}, is over the limit of {LONGEST_SENTENCE:,} tokens. Split it."
