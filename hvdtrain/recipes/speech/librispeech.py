"""LibriSpeech's folders: audio files beside a *.trans.txt that names them."""

import os
from collections.abc import Iterator

from hvdtrain import UsageError
from hvdtrain.data.formats.folders import walk
from hvdtrain.recipes.speech import audio
from hvdtrain.recipes.speech.dataset import Speech
from hvdtrain.recipes.speech.index import Utterance
from hvdtrain.recipes.speech.tables import read_table


class LibriSpeech(Speech):
    """`path` is a folder such as train-clean-100, or a list of them."""

    def utterances(self) -> Iterator[Utterance]:
        files: dict[str, str] = {}
        texts: dict[str, str] = {}
        for entry in (entry for folder in self.paths for entry in walk(folder)):
            name, suffix = os.path.splitext(entry.name)
            if entry.name.lower().endswith(".trans.txt"):
                for key, (number, text) in read_table(entry.path, self.encoding).items():
                    if texts.setdefault(key, text) != text:
                        raise UsageError(
                            f"{entry.path}, line {number}, gives {key} a different transcript from "
                            "an earlier file's. Keep one transcript."
                        )
            elif (
                suffix.lower() in audio.SUFFIXES
                and files.setdefault(name, entry.path) != entry.path
            ):
                raise UsageError(
                    f"{files[name]} and {entry.path} have the same utterance id. Keep one of them."
                )
        for (name, file), seconds in zip(files.items(), self.lengths(files.values()), strict=True):
            if isinstance(seconds, str):
                yield Utterance(name, texts.get(name), fault=seconds)
            else:
                yield Utterance(name, texts.get(name), seconds, [file, 0])
        for name in texts.keys() - files.keys():
            yield Utterance(name, texts[name], fault="no file has that name")
