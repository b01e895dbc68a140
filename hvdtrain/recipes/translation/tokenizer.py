"""Text to ids and back: a SentencePiece model, or the vocabulary of text that BPE has split."""

import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hvdtrain import UsageError
from hvdtrain.data.formats.text_files import read_lines
from hvdtrain.recipes.extras import optional

PAD, UNK, BOS, EOS = range(4)
_SPECIALS = ["<pad>", "<unk>", "<s>", "</s>"]
# Without normalisation SentencePiece knows no space but U+0020, and has no piece for a tab.
_BREAKS = re.compile(r"[\t\r\n]")


class Tokenizer:
    """`saved` is plain data, which travels with the checkpoint."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.saved = dict(saved)
        self._model = self._joiner = None
        if "sentencepiece" in saved:
            library = optional("sentencepiece", "translation")
            self._model = library.SentencePieceProcessor(model_proto=saved["sentencepiece"])
        else:
            self._pieces = _SPECIALS + saved["vocabulary"].decode().split("\n")
            self._ids = {piece: number for number, piece in enumerate(self._pieces) if number > EOS}

    def __reduce__(self) -> Any:
        return Tokenizer, (self.saved,)

    def __len__(self) -> int:
        return self._model.vocab_size() if self._model else len(self._pieces)

    def encode(self, lines: list[str]) -> list[list[int]]:
        """Return each line's ids, between BOS and EOS."""
        if self._model:
            lines = [_BREAKS.sub(" ", line) for line in lines]
            return self._model.encode(lines, add_bos=True, add_eos=True)
        return [
            [BOS, *(self._ids.get(piece, UNK) for piece in line.split()), EOS] for line in lines
        ]

    def decode(self, ids: Iterable[int]) -> str:
        ids = [number for number in ids if number not in (PAD, BOS, EOS)]
        if self._model:
            return " ".join(self._model.decode(ids).split())
        return self.plain(" ".join(self._pieces[number] for number in ids))

    def unwritable(self, lines: list[str]) -> list[str]:
        """Return the characters of each line that no translation can hold."""
        if not self._model:
            return [""] * len(lines)
        characters = sorted(set("".join("".join(lines).split())))
        written = map(self.decode, self.encode(characters))
        lost = {old for old, new in zip(characters, written, strict=True) if old != new}
        return ["".join(sorted(lost.intersection(line))) for line in lines]

    def plain(self, line: str) -> str:
        """Return a line of the corpus as a person would write it."""
        if self._model:
            return line
        if self._joiner is None:
            moses = optional("sacremoses", "translation")
            self._joiner = moses.MosesDetokenizer(self.saved["language"])
        return self._joiner.detokenize(re.sub(r"@@( |$)", "", line).split())

    def export(self, folder: Path) -> None:
        name, key = (
            ("tokenizer.model", "sentencepiece") if self._model else ("vocab.txt", "vocabulary")
        )
        (folder / name).write_bytes(self.saved[key])


def from_vocabulary(path: str, language: str, encoding: str) -> Tokenizer:
    """Read one piece a line. A count after it is ignored."""
    lines = [line.split() for line in read_lines(path, encoding)]
    if wrong := [n for n, words in enumerate(lines, 1) if words[1:] and not words[-1].isdigit()]:
        raise UsageError(
            f"{path}, line {wrong[0]}, has several words. A vocabulary has one piece on each line."
        )
    if not (pieces := "\n".join(words[0] for words in lines if words)):
        raise UsageError(f"{path} has no pieces. Check the path.")
    return Tokenizer({"vocabulary": pieces.encode(), "language": language})


def train_sentencepiece(pairs: list[tuple[str, str]], pieces: int) -> bytes:
    """Return a BPE model of up to `pieces` pieces. The same pairs give the same model anywhere."""
    library, model = optional("sentencepiece", "translation"), io.BytesIO()
    # NFKC helps with odd input, but a model could never write what it changes, such as an ellipsis.
    nfkc = library.SentencePieceNormalizer(rule_name="nmt_nfkc", escape_whitespaces=False).normalize
    changed = any(nfkc(target).split() != target.split() for _, target in pairs)
    rule = {"normalization_rule_name": "identity"} if changed else {}
    try:
        library.SentencePieceTrainer.train(
            sentence_iterator=(_BREAKS.sub(" ", text) for pair in pairs for text in pair),
            model_writer=model,
            model_type="bpe",
            vocab_size=pieces,
            hard_vocab_limit=False,
            character_coverage=0.99995,
            pad_id=PAD,
            unk_id=UNK,
            bos_id=BOS,
            eos_id=EOS,
            minloglevel=2,
            **rule,
        )
    except RuntimeError as error:
        reason = str(error).rsplit("] ", 1)[-1]
        raise UsageError(
            f"No tokenizer of {pieces} pieces fits the text: {reason} Raise data.train.pieces."
        ) from error
    return model.getvalue()
