"""Chats, completions and preference pairs, tokenized once and read from the cache."""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain import UsageError
from hvdtrain.data.formats.index import ShardSet
from hvdtrain.files import short_hash
from hvdtrain.recipes.huggingface import tokens
from hvdtrain.recipes.language import forms
from hvdtrain.recipes.language.batches import Example, ids_of
from hvdtrain.recipes.language.dataset import TokenDataset
from hvdtrain.recipes.language.forms import Continuation, Conversation, Form, RowError
from hvdtrain.recipes.language.rows import ROWS, data_files, read_rows
from hvdtrain.recipes.language.template import ChatTemplate, find_template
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
from hvdtrain.text import clipped, plural, some

log = logging.getLogger(__name__)

# The columns of the index. A pair's first sequence has FIRST tokens, and the second follows it.
OFFSET, LENGTH, LINE, FIRST = range(4)
_SHOWN_CHARACTERS = 900


@dataclass
class ChatEncoder(Encoder):
    template: str | None
    max_length: int
    pairs: bool

    @cached_property
    def chat_template(self) -> ChatTemplate:
        if not self.template:
            raise UsageError(
                f"{self.name} has no chat template, and the data has chats. Choose an "
                "instruction-tuned model, or set data.train.template to the name of such a model "
                "or to a Jinja file."
            )
        return ChatTemplate(self.tokenizer, self.template)

    def rows(self, file: Path) -> Iterator[Row]:
        single = [("prompt", "completion"), ("messages",), ("text",)]
        paired = [("prompt", "chosen", "rejected"), ("chosen", "rejected")]
        return read_rows(file, paired if self.pairs else single, self.encoding)

    def encode(self, file: Path, rows: list[Row]) -> Encoded:
        done, parts, limit = Encoded(), [], f"max_length={self.max_length}"
        for line, row in rows:
            with blaming(file, line):
                found = forms.preference(row) if self.pairs else [forms.supervised(row)]
                whole = list(map(self._sequence, found))
            sequences = [each[: self.max_length] for each in whole]
            if not all((each[1:] < 0).any() for each in whole):
                done.remark("left out, with no answer to train on", line)
            elif not all((each[1:] < 0).any() for each in sequences):
                done.remark(f"left out, since the prompt alone fills {limit}", line)
            else:
                if max(map(len, whole)) > self.max_length:
                    done.remark(f"cut to {limit}", line)
                if self.pairs and np.array_equal(sequences[0], sequences[1]):
                    done.remark("with two equal answers, which teach nothing", line)
                parts += sequences
                done.records.append(
                    (sum(each.nbytes for each in sequences), line, len(sequences[0]))
                )
                done.counts["trained"] += sum(int((each[1:] < 0).sum()) for each in sequences)
                done.counts["chats"] += isinstance(found[0], Conversation)
        done.content = b"".join(part.tobytes() for part in parts)
        return done

    def _sequence(self, form: Form) -> np.ndarray:
        if isinstance(form, Conversation):
            ids, trained = self.chat_template.encode(form)
        elif isinstance(form, Continuation):
            ids, trained = self._plain(form)
        else:
            ids, trained = form.ids, form.is_trained
            if odd := [each for each in ids if not 0 <= each < self.ids]:
                raise RowError(
                    f"has the token {odd[0]}, but the tokenizer of {self.name} has only "
                    f"{self.ids:,} ids."
                )
        array = np.array(ids, np.int32)
        return np.where(np.array(trained, bool), ~array, array)

    def _plain(self, form: Continuation) -> tuple[list[int], list[bool]]:
        if not form.completion.strip():
            return [], []
        end = self.tokenizer.eos_token or ""
        text = form.prompt + form.completion.removesuffix(end) + end
        prompt, whole = tokens.encode(self.tokenizer, [form.prompt, text])
        # A token may span the border, and is then the completion's.
        shared = forms.shared_length(prompt, whole)
        return whole, [place >= shared for place in range(len(whole))]


class Chat(TokenDataset):
    """A row has `messages`, or `prompt` and `completion`, or `text`, or `input_ids`.

    `template` is a Jinja file or a model's name, in place of the tokenizer's chat template.
    `text_data` is from the training set's metadata.
    """

    path_arguments = ("path", "tokenizer?", "template?")
    _pairs = False

    def __init__(
        self,
        path: str | Sequence[str],
        tokenizer: str,
        max_length: int = 1024,
        pack: bool = True,
        template: str | None = None,
        encoding: str = "utf-8",
        text_data: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(max_length, pack)
        loaded = tokens.load_tokenizer(tokenizer)
        settings = find_template(template, loaded), max_length, self._pairs
        self._encoder: ChatEncoder = ChatEncoder.of(tokenizer, loaded, encoding, *settings)
        shard = functools.partial(TokenizedShard, encoder=self._encoder)
        self.shard_set = ShardSet(path, shard, functools.partial(data_files, suffixes=ROWS))
        self._shows_example = text_data is None

    def prepare(self) -> None:
        tokenize(shards := self.shard_set)
        noun = "pair" if self._pairs else "example"
        warn_of_remarks(shards, noun)
        if not len(self):
            return
        total = int(self.sizes.sum())
        log.info(
            f"{some((shard.path for shard in shards.shards), 2)}: {plural(len(self), noun)}, "
            f"{total:,} tokens, {summed(shards, 'trained') / total:.0%} of them trained"
        )
        if self._shows_example:
            if summed(shards, "chats") and self._encoder.chat_template.stop_token is None:
                log.warning(
                    "The chat template ends the last answer with no special token, so it does not "
                    "teach the model to stop. Set data.train.template to one that does."
                )
            shown = "\n".join(f"  {self._marked(each)}" for each in self[0].sequences)
            log.info(f"{self.example_name(0)}, with the trained tokens in [[ ]]:\n{shown}")

    def __len__(self) -> int:
        return len(self.shard_set.rows)

    def __getitem__(self, index: int) -> Example:
        record = np.frombuffer(self.shard_set.read(index), np.int32)
        first = self.shard_set.rows[index, FIRST]
        sequences = [record[:first], record[first:]] if self._pairs else [record]
        return Example(index, sequences, self._pairs)

    @property
    def sizes(self) -> np.ndarray:
        rows = self.shard_set.rows
        if self._pairs and not self.packs_examples:  # both are padded to the longer
            return 2 * np.maximum(rows[:, FIRST], rows[:, LENGTH] // 4 - rows[:, FIRST])
        return rows[:, LENGTH] // 4

    @cached_property
    def shard_lengths(self) -> np.ndarray:
        return np.bincount(self.shard_set.shard_numbers, minlength=len(self.shard_set.shards))

    def example_name(self, index: int) -> str:
        return f"{self.shard_set.shard_of(index).path}:{self.shard_set.rows[index, LINE]}"

    def fingerprint(self) -> str:
        return short_hash([notes["digest"] for notes in self.shard_set.metadata])

    def metadata(self) -> dict[str, Any]:
        if not summed(self.shard_set, "chats"):
            return super().metadata()
        chat = {"template": self._encoder.template, "stop": self._encoder.chat_template.stop_token}
        return {**super().metadata(), "chat": chat}

    def _marked(self, sequence: np.ndarray) -> str:
        ids, decode = ids_of(sequence).tolist(), self._encoder.tokenizer.decode
        runs = [(flag, len(list(run))) for flag, run in itertools.groupby(sequence < 0)]
        text, end, shown = "", 0, 0
        for is_trained, count in runs[:100]:
            # From the start each time, since a token by itself may decode without its space.
            so_far = decode(ids[: (end := end + count)])
            part, shown = repr(so_far[shown:])[1:-1], len(so_far)
            text += f"[[{part}]]" if is_trained else part
        return clipped(text, _SHOWN_CHARACTERS)


class Preferences(Chat):
    """A row has `chosen` and `rejected`, and `prompt` unless both start with it."""

    _pairs = True
