"""Kaldi's data folders: wav.scp, text and, if there is one, segments."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from hvdtrain import UsageError
from hvdtrain.data.formats.delimited import unquoted
from hvdtrain.recipes.speech import audio
from hvdtrain.recipes.speech.dataset import SLACK_SECONDS, Speech
from hvdtrain.recipes.speech.index import Utterance
from hvdtrain.recipes.speech.tables import read_table

Segment = tuple[str, float, float]


class KaldiFolder(Speech):
    """`path` is a folder or a list of them. Commands in wav.scp need `allow_commands`."""

    def utterances(self) -> Iterator[Utterance]:
        folders = list(map(Path, self.paths))
        origins = [self._origins(folder) for folder in folders]
        lengths = iter(self.lengths(origin for each in origins for origin in each.values()))
        for folder, each in zip(folders, origins, strict=True):
            yield from self._of(folder, {name: (at, next(lengths)) for name, at in each.items()})

    def _origins(self, folder: Path) -> dict[str, audio.Origin]:
        for name in ("wav.scp", "text"):
            if not (folder / name).is_file():
                raise UsageError(f"{folder} has no {name}. Name a Kaldi data folder with audio.")
        origins: dict[str, audio.Origin] = {}
        find = audio.Finder(file := folder / "wav.scp")
        for name, (number, value) in read_table(file, self.encoding).items():
            if not value:
                raise UsageError(f"{file}, line {number}, has no path after {name[:60]}. Add one.")
            if value.endswith("|") and not self.allow_commands:
                raise UsageError(
                    f"{file}, line {number}, is a shell command: {value[:200]!r}. "
                    "If you trust every line of the file, set data.allow_commands=true."
                )
            origins[name] = (
                {"command": value[:-1]} if value.endswith("|") else find(unquoted(value))
            )
        return origins

    def _of(
        self, folder: Path, recordings: dict[str, tuple[audio.Origin, float | str]]
    ) -> Iterator[Utterance]:
        texts = {
            name: text for name, (_, text) in read_table(folder / "text", self.encoding).items()
        }
        cut = (folder / "segments").exists()
        segments = (
            self._segments(folder / "segments") if cut else {n: (n, 0, -1) for n in recordings}
        )
        listing = "segments" if cut else "wav.scp"
        if texts and segments and texts.keys().isdisjoint(segments):
            raise UsageError(
                f"{folder}: the ids of text, such as {next(iter(texts))[:60]!r}, are not those of "
                f"{listing}, such as {next(iter(segments))[:60]!r}. Start each line with the "
                "utterance's id and a space."
            )
        for name in texts.keys() - segments.keys():
            yield Utterance(name, texts[name], fault=f"not in {listing}")
        for name, (recording, start, end) in segments.items():
            origin, length = recordings.get(recording, ("", f"{recording} is not in wav.scp"))
            if isinstance(origin, str) and re.search(r"\.ark:\d+$", origin):
                yield Utterance(name, texts.get(name), fault="Kaldi archives are not read")
            elif isinstance(length, str):
                yield Utterance(name, texts.get(name), fault=length)
            elif cut and not length:
                yield Utterance(name, texts.get(name), fault=f"{recording} has {audio.NO_SAMPLES}")
            elif cut and (start >= length or end > length + SLACK_SECONDS):
                yield Utterance(name, texts.get(name), fault=f"{recording} ends at {length:g} s")
            else:
                seconds = (length if end < 0 else min(end, length)) - start
                yield Utterance(name, texts.get(name), seconds, [origin, start])

    def _segments(self, file: Path) -> dict[str, Segment]:
        segments = {}
        for name, (number, value) in read_table(file, self.encoding).items():
            try:
                recording, *times = value.split()
                start, end = map(_seconds, times)
                if not 0 <= start < (math.inf if end == -1 else end):
                    raise ValueError
            except ValueError:
                raise UsageError(
                    f"{file}, line {number}, must be: utterance, recording, start, and a later end "
                    "or -1. Times are in seconds, as in 12.5."
                ) from None
            segments[name] = (recording, start, end)
        return segments


def _seconds(text: str) -> float:
    """A decimal comma is read, except where it may mark thousands."""
    return float(text if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) else text.replace(",", "."))
