"""A microbatch of speech, and the audio files given to `hvdtrain predict`."""

import logging
from typing import Any

from torch import Tensor

from hvdtrain import UsageError
from hvdtrain.data.formats.folders import files_in
from hvdtrain.recipes.speech import audio
from hvdtrain.recipes.speech.features import Features

log = logging.getLogger(__name__)

# Both models shorten time by 3 or 4, and BatchNorm needs two frames after that.
LEAST_FRAMES = 8
LONGEST_SECONDS = 300


def padded(utterances: list[Tensor]) -> dict[str, Any]:
    """Return `features` (batch, time, bins), zero past each length in `frames`."""
    frames = [max(len(each), LEAST_FRAMES) for each in utterances]
    features = utterances[0].new_zeros(len(frames), max(frames), utterances[0].shape[1])
    for row, each in zip(features, utterances, strict=True):
        row[: len(each)] = each
    return {"features": features, "frames": frames}


class AudioFiles:
    def __init__(self, paths: list[str], features: Features) -> None:
        features.check_computable("Audio cannot be transcribed")
        self._files, self._features = files_in(paths, audio.SUFFIXES), features
        self.sizes = list(map(_seconds, self._files))

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Tensor:
        samples = audio.resampled(*audio.read(self._files[index]), self._features.sample_rate)
        return self._features.normalised(self._features.of(samples))

    def collate(self, examples: list[Tensor]) -> dict[str, Any]:
        return padded(examples)

    def example_name(self, index: int) -> str:
        return self._files[index]


def _seconds(file: str) -> float:
    try:
        seconds = audio.length(file)
    except OSError as error:
        raise UsageError(f"{file}: {error}. Convert it to WAV or FLAC.") from error
    if not seconds:
        log.warning(f"{file} is transcribed as silence, since it has {audio.NO_SAMPLES}.")
    if seconds > LONGEST_SECONDS:
        raise UsageError(
            f"{file} lasts {seconds:.0f} s; the limit is {LONGEST_SECONDS} s. Split it."
        )
    return seconds
