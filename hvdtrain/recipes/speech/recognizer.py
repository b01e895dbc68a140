"""What the speech models share: error rates, alignments, and transcribing files."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hvdtrain import Task
from hvdtrain.recipes.extras import optional
from hvdtrain.recipes.speech.batches import AudioFiles
from hvdtrain.recipes.speech.features import Features
from hvdtrain.recipes.speech.vocabulary import restored

_EDITS = {"replace": "substitutions", "delete": "deletions", "insert": "insertions"}


class Recognizer(Task):
    """A subclass gives `encode(batch)`, and from its result `objective` and `transcribe`."""

    def __init__(self, features: Mapping[str, Any], vocabulary: Mapping[str, Any]) -> None:
        super().__init__()
        self.features, self.vocabulary = Features(**features), restored(vocabulary)
        _distance()  # missing it should not wait for the first evaluation

    def encode(self, batch: Any) -> Any:
        raise NotImplementedError

    def objective(self, encoded: Any, targets: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def transcribe(self, encoded: Any, frames: list[int]) -> list[list[str]]:
        raise NotImplementedError

    def loss(self, batch: Any) -> tuple[Tensor, Tensor]:
        return self.objective(self.encode(batch), batch["targets"])

    def statistics(self, batch: Any) -> Mapping[str, Any]:
        encoded = self.encode(batch)
        loss, count = self.objective(encoded, batch["targets"])
        heard = map(self.vocabulary.shown, self.transcribe(encoded, batch["frames"]))
        said = (self.vocabulary.shown(text.split()) for text in batch["texts"])
        results = list(zip(batch["ids"], said, heard, strict=True))
        return {"loss": loss, "count": count, "results": results}

    def scores(self, totals: Mapping[str, Any]) -> Mapping[str, Any]:
        edits, words, wrong, characters = dict.fromkeys(_EDITS.values(), 0), 0, 0, 0
        for _, said, heard in totals["results"]:
            for edit in _distance().editops(said.split(), heard.split()):
                edits[_EDITS[edit.tag]] += 1
            words, characters = words + len(said.split()), characters + len(said)
            wrong += _distance().distance(said, heard)
        rates = {"wer": sum(edits.values()) / max(words, 1), "cer": wrong / max(characters, 1)}
        return {"loss": totals["loss"] / max(totals["count"], 1), **rates, **edits, "words": words}

    def reports(self, totals: Mapping[str, Any]) -> Mapping[str, str]:
        return {"alignments.txt": "".join(alignment(*row) for row in sorted(totals["results"]))}

    def inputs(self, files: list[str]) -> AudioFiles:
        return AudioFiles(files, self.features)

    def predict(self, batch: Any) -> list[str]:
        return list(
            map(self.vocabulary.shown, self.transcribe(self.encode(batch), batch["frames"]))
        )


def _distance() -> Any:
    return optional("rapidfuzz.distance", "speech").Levenshtein


def alignment(name: str, reference: str, hypothesis: str) -> str:
    """Return the two in columns, with S, D or I below each error."""
    said, heard = reference.split(), hypothesis.split()
    columns: list[tuple[str, ...]] = []
    for tag, start, end, other_start, other_end in _distance().opcodes(said, heard):
        length = max(end - start, other_end - other_start)
        sides = (said[start:end], heard[other_start:other_end])
        mark = _EDITS[tag][0].upper() if tag in _EDITS else ""
        columns += zip(*(side or ["***"] * length for side in sides), [mark] * length, strict=True)
    rows = [
        " ".join(
            [label, *(column[row].ljust(max(map(len, column))) for column in columns)]
        ).rstrip()
        for row, label in enumerate(("REF", "HYP", "   "))
    ]
    errors = sum(bool(mark) for _, _, mark in columns)
    return "\n".join([f"{name}  errors {errors}  words {len(said)}", *filter(None, rows)]) + "\n\n"
