"""Text files, tokenized for a `transformers` model and held in memory."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hvdtrain import UsageError
from hvdtrain.data.formats.text_files import TABLES, read_lines, read_records, suffix
from hvdtrain.recipes.huggingface import library
from hvdtrain.text import plural, some, suggestion

log = logging.getLogger(__name__)

IGNORED = -100
MOST_CHARACTERS = 2 * 10**9
_CHUNK = 10_000


class Text:
    """A line of a text file, or a row of a CSV, TSV or JSON-lines file, is an example.

    `text` and `target` name the columns. `collator` is called with `tokenizer=` and returns a
    collate function; the default suits `kind`.
    """

    # A tokenizer may also be a name on the hub, which is no file and must not change.
    path_arguments: tuple[str, ...] = ("path", "tokenizer?")

    def __init__(
        self,
        path: str | list[str],
        tokenizer: str,
        kind: str = "causal_lm",
        text: str = "text",
        target: str | None = None,
        max_length: int = 512,
        encoding: str = "utf-8",
        collator: Callable[..., Any] | None = None,
        classes: list[str] | None = None,
    ) -> None:
        if kind not in library.KINDS:
            raise UsageError(f"Text has no kind {kind}.{suggestion(kind, library.KINDS)}")
        self._tokenizer, self._kind = library.load_tokenizer(tokenizer), kind
        self._most = min(max_length, self._tokenizer.model_max_length)
        self._collate = (collator or self._usual_collator)(tokenizer=self._tokenizer)
        target = target or {"seq2seq": "target", "classification": "label"}.get(kind)
        paths = [path] if isinstance(path, str) else list(path)
        rows = list(_rows(paths, [text, target] if target else [text], encoding))
        self._places = [place for place, _ in rows]
        self._ids = self._encode([fields[0] for _, fields in rows], "text")
        self._labels: list[Any] = self._ids if kind == "causal_lm" else []
        self._classes: list[str] = []
        self.sizes = np.array([[len(ids)] for ids in self._ids]).reshape(-1, 1)
        if kind == "seq2seq":
            self._labels = self._encode([fields[1] for _, fields in rows], "text_target")
            self.sizes = np.column_stack([self.sizes, [len(ids) for ids in self._labels]])
        elif kind == "classification":
            self._number_labels([fields[1] for _, fields in rows], classes)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example = {"input_ids": self._ids[index].tolist()}
        return {**example, "labels": self._labels[index].tolist()} if self._labels else example

    def collate(self, examples: list[dict[str, Any]]) -> Any:
        return self._collate(examples)

    def example_name(self, index: int) -> str:
        return "{}:{}".format(*self._places[index])

    def metadata(self) -> dict[str, Any]:
        return {"classes": self._classes} if self._classes else {}

    def fingerprint(self) -> str:
        return hashlib.sha256(
            b"".join(row.tobytes() for row in self._ids + self._labels)
        ).hexdigest()

    def _usual_collator(self, tokenizer: Any) -> Any:
        name = {"masked_lm": "ForLanguageModeling", "classification": "WithPadding"}
        # ForSeq2Seq pads labels by position, and so keeps an end token that is also the padding.
        return getattr(library.transformers(), f"DataCollator{name.get(self._kind, 'ForSeq2Seq')}")(
            tokenizer
        )

    def _encode(self, texts: list[str], side: str) -> list[np.ndarray]:
        rows, cut, end = [], [], self._tokenizer.eos_token_id
        for start in range(0, len(texts), _CHUNK):
            chunk = self._tokenizer(**{side: texts[start : start + _CHUNK]}, verbose=False)
            for index, ids in enumerate(chunk["input_ids"], start):
                if self._kind == "causal_lm" and end is not None and ids[-1:] != [end]:
                    ids = [*ids, end]
                if len(ids) > self._most:
                    cut.append(self.example_name(index))
                    shortened = self._tokenizer(
                        **{side: texts[index]}, truncation=True, max_length=self._most
                    )
                    ids = shortened["input_ids"]
                rows.append(np.array(ids, np.int32))
        if cut:
            log.warning(
                f"{plural(len(cut), 'example')} cut to max_length={self._most}: {some(cut, 3)}."
            )
        return rows

    def _number_labels(self, labels: list[str], classes: list[str] | None) -> None:
        found = set(labels)
        in_order = sorted(found, key=int if all(map(str.isdecimal, found)) else None)
        self._classes = list(map(str, classes or in_order))
        numbers = {label: np.int64(number) for number, label in enumerate(self._classes)}
        for index, label in enumerate(labels):
            if label not in numbers:
                raise UsageError(
                    f"{self.example_name(index)} has the label {label!r}, which training has not: "
                    f"{some(self._classes)}. Correct it."
                )
        self._labels = [numbers[label] for label in labels]


def _rows(paths: list[str], columns: list[str], encoding: str) -> Iterator[tuple[Any, list[str]]]:
    characters = 0
    for path in paths:
        if suffix(path) in TABLES:
            records = read_records(path, columns, encoding)
        elif len(columns) == 1:
            records = ((n, [line]) for n, line in enumerate(read_lines(path, encoding), 1))
        else:
            raise UsageError(f"{path} needs the columns {some(columns)}, in a {some(TABLES)} file.")
        empty = []
        for number, values in records:
            fields = ["" if value is None else str(value).strip() for value in values]
            if (characters := characters + sum(map(len, fields))) > MOST_CHARACTERS:
                raise UsageError(
                    f"{path} takes the text past {MOST_CHARACTERS:,} characters, the most that is "
                    "held in memory. Tokenize it beforehand, and write a dataset that maps it."
                )
            if all(fields):
                yield (path, number), fields
            else:
                empty.append(number)
        if empty:
            log.warning(
                f"Left out of {path} as empty: {plural(len(empty), 'line')} ({some(empty)})."
            )


class Prompts:
    """Every line of the files, even an empty one, so that answers line up with them."""

    named_results = False

    def __init__(self, files: list[str], tokenizer: str) -> None:
        self._tokenizer = library.load_tokenizer(tokenizer)
        lines = [(f"{f}:{n}", line) for f in files for n, line in enumerate(read_lines(f), 1)]
        self._names = [name for name, _ in lines]
        encoded = self._tokenizer([line for _, line in lines], verbose=False) if lines else {}
        self._ids = [ids or [self._tokenizer.pad_token_id] for ids in encoded.get("input_ids", [])]
        self.sizes = list(map(len, self._ids))
        if over := [
            n
            for n, size in zip(self._names, self.sizes, strict=True)
            if size > self._tokenizer.model_max_length
        ]:
            most = self._tokenizer.model_max_length
            raise UsageError(f"{some(over, 3)}: over the model's {most} tokens. Split the text.")

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"input_ids": self._ids[index]}

    def example_name(self, index: int) -> str:
        return self._names[index]

    def collate(self, examples: list[dict[str, Any]]) -> Any:
        return self._tokenizer.pad(examples, return_tensors="pt")
