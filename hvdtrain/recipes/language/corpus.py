"""Text or token files for pretraining: one stream of tokens for each file, read in windows."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hvdtrain import UsageError
from hvdtrain.data.formats.finding import File
from hvdtrain.data.formats.index import Shard, ShardSet
from hvdtrain.data.formats.records import doubt_about_plain
from hvdtrain.data.formats.text_files import read_lines, suffix
from hvdtrain.files import short_hash
from hvdtrain.recipes.huggingface import tokens
from hvdtrain.recipes.language.batches import Example
from hvdtrain.recipes.language.dataset import TokenDataset
from hvdtrain.recipes.language.forms import RowError, checked_text
from hvdtrain.recipes.language.rows import LONGEST_LINE, ROWS, data_files, read_rows
from hvdtrain.recipes.language.token_files import FLAT, TokenFile, check_ids, narrowest
from hvdtrain.recipes.language.tokenizing import (
    Encoded,
    Encoder,
    Row,
    TokenizedShard,
    blaming,
    summed,
    tokenize,
    warn_of_remarks,
)
from hvdtrain.recipes.settings import check_choice
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)

_DOCUMENTS = ("lines", "paragraphs", "files")
_DTYPES = ("uint16", "uint32", "int32", "int64")
# A longer document of a text file is tokenized in pieces, each of whole lines.
_PIECE = 2**18


class _Piece(str):
    """Text that does not start its document, or does not end it."""

    starts, ends = True, True


@dataclass
class TextEncoder(Encoder):
    column: str
    documents: str

    @cached_property
    def start(self) -> list[int]:
        """The token that the tokenizer puts before a text, if any."""
        added = self.tokenizer("")["input_ids"][:1]
        return [each for each in added if each == self.tokenizer.bos_token_id]

    def rows(self, file: Path) -> Iterator[Row]:
        if suffix(file) not in ROWS:
            yield from self._plain(file)
            return
        for line, row in read_rows(file, [(self.column,)], self.encoding, only_those=True):
            with blaming(file, line):
                if self.column not in row or not isinstance(row[self.column], str | None):
                    raise RowError(
                        f"has no text in {self.column!r}; its columns are {some(row)}. Set "
                        "data.train.text, or for chats use data=chat."
                    )
                yield line, checked_text(row[self.column] or "")

    def _plain(self, file: Path) -> Iterator[Row]:
        held, size, first, starts = list[str](), 0, 1, True

        def piece(ends: bool) -> Row:
            text = _Piece("\n" * (not starts) + "\n".join(held))
            text.starts, text.ends = starts, ends
            return first, text

        for number, line in enumerate(read_lines(file, self.encoding, LONGEST_LINE), 1):
            if number == 1 and (doubt := doubt_about_plain(file, line)):
                log.warning(doubt)
            if self.documents == "lines":
                yield from [(number, line)] if line.strip() else ()
            elif self.documents == "paragraphs" and not line.strip():
                yield from [piece(ends=True)] if held else ()
                held, size, first, starts = [], 0, number + 1, True
            else:
                if size > _PIECE:
                    yield piece(ends=False)
                    held, size, starts = [], 0, False
                held.append(line)
                size += len(line) + 1
        yield from [piece(ends=True)] if held else ()

    def encode(self, file: Path, rows: list[Row]) -> Encoded:
        done, stream, end = Encoded(), list[int](), [self.tokenizer.eos_token_id]
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation(), backend.no_padding()
        found = backend.encode_batch_fast([str(text) for _, text in rows], add_special_tokens=False)
        for (line, text), encoding in zip(rows, found, strict=True):
            starts, ends, ids = (
                getattr(text, "starts", True),
                getattr(text, "ends", True),
                encoding.ids,
            )
            if starts and ends and not text.strip():
                done.remark("left out as empty", line)
                continue
            stream += self.start if starts and ids[:1] != self.start else ()
            stream += ids
            stream += end if ends and ids[-1:] != end else ()
            done.counts["documents"] += ends
        done.content = np.array(stream, narrowest(self.ids)).tobytes()
        return done


class Tokens(TokenDataset):
    """An example is a window of `max_length` tokens. Each token is trained once in a pass.

    A document is a row's `text` column, or in a plain file one of its `documents`. With `pack`,
    no document in a window attends to another. `dtype` is for flat files that have no header.
    """

    def __init__(
        self,
        path: str | Sequence[str],
        tokenizer: str,
        max_length: int = 1024,
        pack: bool = True,
        text: str = "text",
        documents: str = "lines",
        dtype: str | None = None,
        encoding: str = "utf-8",
    ) -> None:
        super().__init__(max_length, pack)
        check_choice("data.train.documents", documents, _DOCUMENTS)
        if dtype is not None:
            check_choice("data.train.dtype", dtype, _DTYPES)
        loaded = tokens.load_tokenizer(tokenizer)
        if loaded.eos_token_id is None:
            raise UsageError(
                f"{tokenizer} has no end-of-text token, which must end each document. Set "
                "data.train.tokenizer to a tokenizer that has one."
            )
        self._encoder: TextEncoder = TextEncoder.of(tokenizer, loaded, encoding, text, documents)
        self._start, self._end = self._encoder.start, loaded.eos_token_id

        def shard(file: File) -> Shard:
            if suffix(file.name) in FLAT:
                return TokenFile(file, self._encoder.ids, dtype)
            return TokenizedShard(file, self._encoder)

        choose = functools.partial(data_files, suffixes=(*FLAT, *ROWS, ".txt", ".text", ".md"))
        self.shard_set = ShardSet(path, shard, choose)

    def prepare(self) -> None:
        tokenize(shards := self.shard_set)
        warn_of_remarks(shards, "row")
        total, documents = int(self._counts.sum()), summed(shards, "documents")
        within = f" in {plural(documents, 'document')}" * bool(documents)
        log.info(
            f"{some((shard.path for shard in shards.shards), 2)}: {total:,} tokens{within}, "
            f"read as {plural(len(self), 'example')} of up to {self.max_length:,}"
        )

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: int) -> Example:
        number, start = self._place(index)
        notes, shard = self.shard_set.metadata[number], self.shard_set.shards[number]
        dtype = self._dtype(number)
        # A file's last window reaches back, so that it is full. What it repeats is only context.
        repeated = min(start, max(0, start + self.max_length + 1 - int(self._counts[number])))
        offset = notes.get("offset", 0) + (start - repeated) * dtype.itemsize
        # One more, as the last one's target.
        ids = np.frombuffer(shard.read(offset, (self.max_length + 1) * dtype.itemsize), dtype)
        check_ids(ids, self._encoder.ids, self.example_name(index))
        starts = self._document_starts(ids) if self.packs_examples else ()
        edges, trained = [0, *starts, len(ids) - 1], ~ids.astype(np.int32)
        trained[: repeated + 1] = ids[: repeated + 1]
        return Example(index, [trained[a : b + 1] for a, b in itertools.pairwise(edges)])

    @cached_property
    def shard_lengths(self) -> np.ndarray:
        return -(-np.maximum(self._counts - 1, 0) // self.max_length)

    @property
    def sizes(self) -> np.ndarray | int:
        """Only a file that is shorter than a window gives a shorter example."""
        if np.count_nonzero(self._counts <= self.max_length) <= len(self) // 1000:
            return self.max_length
        return np.repeat(np.minimum(self._counts - 1, self.max_length), self.shard_lengths)

    def example_name(self, index: int) -> str:
        number, start = self._place(index)
        return f"{self.shard_set.shards[number].path}@{start}"

    def fingerprint(self) -> str:
        return short_hash([(notes["bytes"], notes["digest"]) for notes in self.shard_set.metadata])

    @cached_property
    def _counts(self) -> np.ndarray:
        notes = enumerate(self.shard_set.metadata)
        return np.array([each["bytes"] // self._dtype(number).itemsize for number, each in notes])

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.shard_lengths)])

    def _document_starts(self, ids: np.ndarray) -> np.ndarray:
        """Where a document has no start token, the end token before it serves as one."""
        is_start = np.isin(ids, self._start)
        return np.flatnonzero(is_start[1:-1] | ((ids[1:-1] == self._end) & ~is_start[2:])) + 1

    def _dtype(self, number: int) -> np.dtype:
        return np.dtype(self.shard_set.metadata[number].get("dtype", narrowest(self._encoder.ids)))

    def _place(self, index: int) -> tuple[int, int]:
        """Return an example's shard, and its first token there."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = int(np.searchsorted(self._bounds, index, "right")) - 1
        return number, int(index - self._bounds[number]) * self.max_length
