"""Text files, tokenized for a `transformers` model and held in memory."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import classes as labelling
from hvdtrain.recipes.huggingface import heads, library, tokens
from hvdtrain.recipes.huggingface.rows import (
    Row,
    read_rows,
    warn_of_indentation,
    warn_of_unused_column,
    without,
)
from hvdtrain.recipes.settings import check_count, check_switch
from hvdtrain.text import plural, some, suggestion

log = logging.getLogger(__name__)

# Each kind's usual target column.
_TARGETS = {
    "causal_lm": None,
    "masked_lm": None,
    "seq2seq": "target",
    "classification": "label",
    "regression": "label",
}
_CHUNK = 10_000


class Text:
    """A line of a text file, or a row of a CSV, TSV or JSON-lines file, is an example.

    `text` and `target` name the columns. `collator` is called with `tokenizer=` and returns a
    collate function; the default suits `kind`. `text_data` is from the training set's metadata.
    """

    # A tokenizer may also be a name on the hub, which is no file and must not change.
    path_arguments: tuple[str, ...] = ("path", "tokenizer?")

    def __init__(
        self,
        path: str | list[str],
        tokenizer: str,
        kind: str = "causal_lm",
        text: str | int = "text",
        target: str | int | None = None,
        max_length: int = 512,
        encoding: str = "utf-8",
        collator: Callable[..., Any] | None = None,
        classes: list[str] | None = None,
        strip: bool | None = None,
        text_data: Mapping[str, Any] | None = None,
    ) -> None:
        _check_keys(kind, text, target, classes, collator)
        check_switch("data.train.strip", strip)
        self._tokenizer = tokens.padding_on_the_right(tokens.load_tokenizer(tokenizer))
        self._kind, self._classes = kind, list(map(str, classes or ()))
        self._types = tokens.token_types(self._tokenizer)
        config = library.if_present("AutoConfig", tokenizer)
        self._set_limit(max_length, config)
        self._set_collator(collator, tokenizer)
        training = text_data or {}
        strip = training.get("strip") if strip is None else strip
        # What the model must know to check itself, and to read the files that it predicts for.
        self._reading = {"tokenizer": tokenizer, "column": text, "kind": None if collator else kind}
        self._reading |= {"max_length": self._most, "strip": strip is not False}

        target = _TARGETS[kind] if target is None else target
        paths = [path] if isinstance(path, str) else list(path)
        rows = self._read(paths, [text] if target is None else [text, target], encoding, strip)
        self._places = [(row.path, row.line) for row in rows]
        self._ids = self._encode([row.fields[0] for row in rows], "text")
        self._labels: list[Any] = self._ids if kind == "causal_lm" else []
        self.sizes = np.array([[len(ids)] for ids in self._ids]).reshape(-1, 1)
        targets = [row.fields[-1] for row in rows]
        if kind == "seq2seq":
            self._labels = self._encode(targets, "text_target")
            self.sizes = np.column_stack([self.sizes, [len(ids) for ids in self._labels]])
        elif kind == "regression":
            self._labels = list(np.array(labelling.scores(targets, self.example_name), np.float32))
            labelling.warn_of_totals(
                [row.fields[0] for row in rows], self._labels, self.example_name
            )
        elif kind == "classification" and rows:
            self._number_labels(targets, config, paths)
            highest = int(max(self._labels))
            labelling.check_numbering(self._classes, training.get("classes"), highest)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example = tokens.model_inputs(self._ids[index].tolist(), self._types)
        if self._mask:  # here, where the seed is the example's own, and not its microbatch's
            return {key: value[0].tolist() for key, value in self._mask([example]).items()}
        return {**example, "labels": self._labels[index].tolist()} if self._labels else example

    def collate(self, examples: list[dict[str, Any]]) -> Any:
        return self._collate(examples)

    def example_name(self, index: int) -> str:
        return "{}:{}".format(*self._places[index])

    def metadata(self) -> dict[str, Any]:
        vocabulary = {
            "ids": tokens.id_count(self._tokenizer),
            "digest": tokens.digest(self._tokenizer),
        }
        classes = {"classes": self._classes} if self._classes else {}
        return {**classes, "text_data": {**self._reading, **vocabulary, **classes}}

    def fingerprint(self) -> str:
        return hashlib.sha256(
            b"".join(row.tobytes() for row in self._ids + self._labels)
        ).hexdigest()

    def _set_limit(self, max_length: int, config: Any) -> None:
        least = self._tokenizer.num_special_tokens_to_add() + 1 + (self._kind == "causal_lm")
        check_count("data.train.max_length", max_length, least)
        most = tokens.length_limit(self._tokenizer, config and tokens.positions_of(config))
        self._most = min(max_length, most)
        self._limit = (
            f"max_length={max_length}" if max_length <= most else f"the model's {most} tokens"
        )

    def _set_collator(self, collator: Callable[..., Any] | None, name: str) -> None:
        transformers, self._mask = library.transformers(), None
        if self._kind == "masked_lm" and not collator:
            if self._tokenizer.mask_token is None:
                raise UsageError(
                    f"{name} has no mask token, which masked_lm needs. Choose another model.kind, "
                    "or a model such as BERT."
                )
            self._mask = transformers.DataCollatorForLanguageModeling(self._tokenizer)
        # ForSeq2Seq pads labels by position, and so keeps an end token that is also the padding.
        usual = "WithPadding" if _TARGETS[self._kind] == "label" else "ForSeq2Seq"
        collator = collator or getattr(transformers, f"DataCollator{usual}")
        self._collate = collator(tokenizer=self._tokenizer)

    def _read(
        self, paths: list[str], columns: list[Any], encoding: str, strip: bool | None
    ) -> list[Row]:
        rows = list(read_rows(paths, columns, encoding))
        warn_of_unused_column(paths, columns[0])
        rows = without(rows, [not row.fields[0].strip() for row in rows], "as empty")
        texts = 2 if self._kind == "seq2seq" else 1
        if strip is None:
            warn_of_indentation(rows, texts)
        kept = texts if strip is False else 0
        for row in rows:
            row.fields[kept:] = map(str.strip, row.fields[kept:])
        if len(columns) == 1:
            return rows
        absent = {""}
        if _TARGETS[self._kind] == "label":
            absent |= labelling.missing({row.fields[1] for row in rows} - absent, self._classes)
        unlabelled = [row.fields[1].strip() in absent for row in rows]
        return without(rows, unlabelled, f"for having no value in {columns[1]!r}")

    def _encode(self, texts: list[str], side: str) -> list[np.ndarray]:
        rows, cut, end = [], [], self._tokenizer.eos_token_id
        for start in range(0, len(texts), _CHUNK):
            chunk = tokens.encode(self._tokenizer, texts[start : start + _CHUNK], side)
            for index, ids in enumerate(chunk, start):
                if self._kind == "causal_lm" and end is not None and ids[-1:] != [end]:
                    ids = [*ids, end]
                if len(ids) > self._most:
                    cut.append(self.example_name(index))
                    (ids,) = tokens.encode(self._tokenizer, [texts[index]], side, self._most)
                if not ids:
                    raise UsageError(
                        f"{self.example_name(index)} gives no tokens: {texts[index][:40]!r}. "
                        "Remove it, or check data.train.tokenizer."
                    )
                rows.append(np.array(ids, np.int32))
        if cut:
            log.warning(f"{plural(len(cut), 'example')} cut to {self._limit}: {some(cut, 3)}.")
        self._report_unknown(rows)
        return rows

    def _report_unknown(self, rows: list[np.ndarray]) -> None:
        unknown = self._tokenizer.unk_token_id
        if rows and unknown not in (None, self._tokenizer.eos_token_id):
            counts = np.array([np.count_nonzero(row == unknown) for row in rows])
            if (share := counts.sum() / sum(map(len, rows))) > 0.05:
                log.warning(
                    f"{share:.0%} of the tokens are {self._tokenizer.unk_token}, most of all in "
                    f"{self.example_name(int(counts.argmax()))}. Choose a model whose tokenizer "
                    "knows this language."
                )

    def _number_labels(self, labels: list[str], config: Any, paths: Sequence[str]) -> None:
        if not self._classes:
            known = heads.class_names(config) if config and heads.is_trained(config) else []
            self._classes = labelling.find_classes(labels, self.example_name, known)
        numbers = labelling.class_numbers(labels, self.example_name, self._classes)
        self._labels, counts = list(np.array(numbers, np.int64)), Counter(numbers)
        listed = (f"{name} ({counts[n]:,})" for n, name in enumerate(self._classes))
        log.info(f"{plural(len(self._classes), 'class')} in {some(paths, 2)}: {some(listed, 20)}")


def _check_keys(kind: str, text: Any, target: Any, classes: Any, collator: Any) -> None:
    if kind not in _TARGETS:
        hint = (
            suggestion(kind, _TARGETS) or f" Set data.train.kind to one of {', '.join(_TARGETS)}."
        )
        raise UsageError(f"data=text has no kind {kind}.{hint}")
    if target is not None and _TARGETS[kind] is None:
        raise UsageError(
            f"data.train.target={target} has no use with {kind}, which learns from one column, "
            f"data.train.text={text}. Join the two columns in the file and remove the key, or set "
            "model.kind=seq2seq or classification."
        )
    if text == (_TARGETS[kind] if target is None else target) and kind != "seq2seq":
        raise UsageError(f"data.train.text and data.train.target are both {text}. Change one.")
    if classes is not None and kind != "classification":
        raise UsageError(
            f"data.train.classes has no use with {kind}. Remove it, or set "
            "model.kind=classification."
        )
    if classes is not None and not (
        isinstance(classes, list | tuple) and 1 < len(classes) == len(set(map(str, classes)))
    ):
        raise UsageError(
            f"data.train.classes is {classes!r}, but must list two or more different labels, as "
            "in [low,high]."
        )
    if collator is not None and not callable(collator):
        raise UsageError(
            f"data.train.collator is {collator!r}. Give it a _target_, and _partial_=true."
        )
