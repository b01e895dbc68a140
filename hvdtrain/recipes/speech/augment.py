"""Noise mixing and SpecAugment. The loader seeds `random` for each example."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from hvdtrain import UsageError
from hvdtrain.data.formats.folders import files_in
from hvdtrain.recipes.settings import check_count, check_fraction, is_number, require
from hvdtrain.recipes.speech import audio
from hvdtrain.text import some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Noise:
    """`path` holds recordings such as MUSAN's, and `snr` is a range in decibels."""

    path: str | Sequence[str] = ()
    probability: float = 0.5
    snr: Sequence[float] = (10, 20)

    def __post_init__(self) -> None:
        check_fraction("probability", self.probability)
        is_range = isinstance(self.snr, Sequence) and list(map(is_number, self.snr)) == [True, True]
        require(is_range, "snr", self.snr, "a range in decibels, such as [10,20]")

    @cached_property
    def files(self) -> list[str]:
        files = files_in([self.path] if isinstance(self.path, str) else self.path, audio.SUFFIXES)
        if self.path and not files:
            raise UsageError(
                f"data.train.noise.path={self.path} holds no audio files. Check the path."
            )
        return files

    def check(self, lengths: Sequence[float | str]) -> None:
        """Refuse `files` that cannot be read, and report empty ones, given their lengths."""
        if faults := [each for each in lengths if isinstance(each, str)]:
            raise UsageError(
                f"data.train.noise.path has {some(faults, 3)}. Remove or convert such files."
            )
        if empty := [file for file, each in zip(self.files, lengths, strict=True) if not each]:
            log.warning(f"No noise comes from {some(empty, 3)}: each has {audio.NO_SAMPLES}.")

    def is_due(self) -> bool:
        return bool(self.path) and random.random() < self.probability

    def mixed_into(self, speech: np.ndarray, rate: int) -> np.ndarray:
        file, seconds = random.choice(self.files), len(speech) / rate
        start = random.uniform(0, max(0, audio.length(file) - seconds))
        noise = np.resize(audio.resampled(*audio.read(file, start, seconds), rate), len(speech))
        wanted = np.square(speech).sum() / 10 ** (random.uniform(*self.snr) / 10)
        return speech + noise * np.sqrt(wanted / max(np.square(noise).sum(), 1e-10))


@dataclass(frozen=True)
class SpecAugment:
    """The masks of Park et al. 2019. None of those in time is over `time_share` of the frames."""

    frequency_masks: int = 0
    frequency_width: int = 27
    time_masks: int = 0
    time_width: int = 100
    time_share: float = 0.2

    def __post_init__(self) -> None:
        for key in ("frequency_masks", "frequency_width", "time_masks", "time_width"):
            check_count(key, getattr(self, key), least=0)
        check_fraction("time_share", self.time_share)

    def apply(self, frames: Tensor) -> None:
        if not (self.frequency_masks or self.time_masks):
            return
        mean, longest = frames.mean(), min(self.time_width, int(len(frames) * self.time_share))
        masks = (
            (frames.T, self.frequency_masks, self.frequency_width),
            (frames, self.time_masks, longest),
        )
        for rows, count, widest in masks:
            for _ in range(count):
                width = random.randint(0, min(widest, len(rows)))
                rows.narrow(0, random.randint(0, len(rows) - width), width).fill_(mean)
