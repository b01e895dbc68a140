"""What a speech model writes in: graphemes, word pieces, or a lexicon's phones."""

import io
import itertools
import string
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from hvdtrain import UsageError
from hvdtrain.data.formats.text_files import read_lines
from hvdtrain.recipes.extras import optional
from hvdtrain.recipes.settings import check_choice, check_count, check_limit, require
from hvdtrain.recipes.speech import graphs, lexicon, lexicon_file

UNKNOWN, START, END = range(3)
IGNORED = -1
_SPECIALS = ["<unk>", "<s>", "</s>"]
_NOISE, _WORD_MARK = "<noise>", "▁"
_GRAPHEMES = 76


@dataclass(frozen=True)
class Units:
    """`path` names word pieces or a lexicon; without it they are made from the transcripts.

    `size` is the number of pieces to learn, and `stride` the frames to each phone's score.
    """

    kind: str = "graphemes"
    path: str | None = None
    encoding: str = "utf-8"
    size: int = 1000
    max_length: int = 620
    stride: int = 3

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("graphemes", "pieces", "lexicon"))
        check_count("size", self.size)
        check_limit("max_length", self.max_length)
        check_count("stride", self.stride)
        if self.kind == "graphemes":
            require(not self.path, "path", self.path, "null unless kind is pieces or lexicon")

    def vocabulary(self, texts: Sequence[str]) -> "Vocabulary":
        upper = sum(map(str.isupper, texts)) * 2 > len(texts)
        texts = [" ".join(words_of(text)) for text in texts]
        if self.kind == "lexicon":
            entries = (
                lexicon_file.read(self.path, self.encoding) if self.path else lexicon.spelt(texts)
            )
        elif self.kind == "graphemes":
            entries = _graphemes(texts)
        else:
            entries = self._read_pieces(self.path) if self.path else self._learn_pieces(texts)
        limits = {"max_length": self.max_length, "stride": self.stride}
        saved = {"kind": self.kind, "entries": "\n".join(entries).encode(), "upper": upper}
        return restored(saved | limits)

    def _read_pieces(self, path: str) -> list[str]:
        pieces = [line.split()[0] for line in read_lines(path, self.encoding) if line.strip()]
        if [piece.lower() for piece in pieces[:3]] != _SPECIALS:
            raise UsageError(f"{path} must list one piece a line, starting {' '.join(_SPECIALS)}.")
        return [piece.lower() for piece in pieces]

    def _learn_pieces(self, texts: list[str]) -> list[str]:
        library, model = optional("sentencepiece", "speech"), io.BytesIO()
        settings = {"model_type": "bpe", "hard_vocab_limit": False, "character_coverage": 1}
        try:
            library.SentencePieceTrainer.train(
                sentence_iterator=iter(texts),
                model_writer=model,
                vocab_size=self.size,
                minloglevel=2,
                normalization_rule_name="identity",
                **settings,
            )
        except RuntimeError as error:
            reason = str(error).rsplit("] ", 1)[-1]
            raise UsageError(
                f"No vocabulary of {self.size} word pieces fits the transcripts: {reason} Raise "
                "model.units.size."
            ) from error
        learnt = library.SentencePieceProcessor(model_proto=model.getvalue())
        return [learnt.id_to_piece(number) for number in range(learnt.vocab_size())]


def words_of(text: str) -> list[str]:
    return text.lower().split()


def _graphemes(texts: list[str]) -> list[str]:
    """Lingvo's ids for the space, noise, a to z and the apostrophe; then the corpus's others."""
    fixed = [*_SPECIALS, " ", _NOISE, *string.ascii_lowercase, ".", "'"]
    symbols = fixed + sorted(set().union(*texts) - set(fixed))
    return symbols + [""] * (_GRAPHEMES - len(symbols))


class Vocabulary(ABC):
    """`saved` is plain data, which travels with the checkpoint."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.saved = dict(saved)

    def __reduce__(self) -> Any:
        return restored, (self.saved,)

    @cached_property
    def entries(self) -> list[str]:
        return self.saved["entries"].decode().split("\n")

    def shown(self, words: Sequence[str]) -> str:
        """Return words as text, in the training corpus's case."""
        return " ".join(words).upper() if self.saved["upper"] else " ".join(words)

    @abstractmethod
    def knows(self, word: str) -> bool: ...

    @abstractmethod
    def fits(self, words: list[str], frames: int) -> bool:
        """Can a model learn to write this in so many frames?"""

    @abstractmethod
    def targets(self, transcripts: list[list[str]]) -> Any:
        """Return a microbatch's transcripts as its model's loss takes them."""


class Tokens(Vocabulary):
    """Graphemes or word pieces. Targets run from START to END, padded with IGNORED."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        super().__init__(saved)
        self._ids = {entry: n for n, entry in reversed(list(enumerate(self.entries))) if n > END}
        self._spellings: dict[str, list[int]] = {}

    def __len__(self) -> int:
        return len(self.entries)

    def longest(self, frames: int) -> int:
        """Nobody speaks more than a token in two frames."""
        return min(self.saved["max_length"], frames // 2)

    def knows(self, word: str) -> bool:
        return UNKNOWN not in self.encode([word])

    def fits(self, words: list[str], frames: int) -> bool:
        return len(self.encode(words)) <= self.longest(frames)

    def encode(self, words: list[str]) -> list[int]:
        for word in set(words).difference(self._spellings):
            self._spellings[word] = [self._ids.get(part, UNKNOWN) for part in self._split(word)]
        ids = [number for word in words for number in self._spellings[word]]
        return ids[1:] if self.saved["kind"] == "graphemes" else ids

    def decode(self, ids: list[int]) -> list[str]:
        return "".join(self.entries[n] for n in ids if n > END).replace(_WORD_MARK, " ").split()

    def targets(self, transcripts: list[list[str]]) -> torch.Tensor:
        rows = [torch.tensor([START, *self.encode(words), END]) for words in transcripts]
        return pad_sequence(rows, batch_first=True, padding_value=IGNORED)

    def _split(self, word: str) -> list[str]:
        if self.saved["kind"] == "graphemes":
            return [" ", _NOISE] if word == _NOISE else [" ", *word]
        parts = [_WORD_MARK, *word]
        while merges := [
            (self._ids[left + right], place)
            for place, (left, right) in enumerate(itertools.pairwise(parts))
            if left + right in self._ids
        ]:
            place = min(merges)[1]
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
        return parts


class Phones(Vocabulary):
    """A lexicon. Targets are the graphs of all the ways to say each transcript."""

    @cached_property
    def lexicon(self) -> lexicon.Lexicon:
        return lexicon.Lexicon(self.entries)

    def knows(self, word: str) -> bool:
        return word in self.lexicon.words

    def fits(self, words: list[str], frames: int) -> bool:
        return self.lexicon.fits(words, frames // self.saved["stride"])

    def targets(self, transcripts: list[list[str]]) -> graphs.Graphs:
        said = [list(map(self.lexicon.pronunciations, words)) for words in transcripts]
        return graphs.batched([graphs.numerator(each, lexicon.SILENCE) for each in said])


def restored(saved: Mapping[str, Any]) -> Vocabulary:
    return Phones(saved) if saved["kind"] == "lexicon" else Tokens(saved)
