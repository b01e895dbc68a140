"""What all speech datasets share. A reader only lists its utterances and reads one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hvdtrain import UsageError
from hvdtrain.config.urls import is_url
from hvdtrain.files import cache_folder, short_hash
from hvdtrain.recipes.settings import check_limit, check_switch, is_number, require
from hvdtrain.recipes.speech import audio
from hvdtrain.recipes.speech.augment import Noise, SpecAugment
from hvdtrain.recipes.speech.batches import LONGEST_SECONDS, padded
from hvdtrain.recipes.speech.feature_cache import FeatureCache
from hvdtrain.recipes.speech.features import Features
from hvdtrain.recipes.speech.index import FRAMES, SPEED, Index, Utterance
from hvdtrain.recipes.speech.sections import section
from hvdtrain.recipes.speech.validation import Validation, at_speed
from hvdtrain.recipes.speech.vocabulary import Units, Vocabulary, restored, words_of
from hvdtrain.text import some

_VERSION = 2
# By how much audio may be shorter than its manifest says.
SLACK_SECONDS = 0.5


class Speech(ABC):
    """An example is an utterance at one of `speeds`.

    A `training` set makes the vocabulary, and leaves out what cannot be learnt from. Any other
    gets `features` and `vocabulary` from it, and keeps every utterance for its score.
    """

    size_unit = "seconds"
    path_arguments: tuple[str, ...] = ("path", "units.path", "noise.path")

    def __init__(
        self,
        path: str | Sequence[str],
        training: bool = False,
        units: Mapping[str, Any] | None = None,
        features: Mapping[str, Any] | None = None,
        speeds: Sequence[float] = (1.0,),
        noise: Mapping[str, Any] | None = None,
        spec_augment: Mapping[str, Any] | None = None,
        max_seconds: float | None = None,
        cache_features: bool = False,
        stored_features: bool = True,
        skip_bad: bool = False,
        allow_commands: bool = False,
        encoding: str = "utf-8",
        vocabulary: Mapping[str, Any] | None = None,
    ) -> None:
        paths = [path] if isinstance(path, str | Path) else path
        self.paths = [
            p if is_url(p) else os.path.abspath(os.path.expanduser(p)) for p in map(str, paths)
        ]
        self.allow_commands, self.encoding = allow_commands, encoding
        where = "data.train" if training else "data.val"
        self._units = section(Units, units, "model.units")
        self._asked = section(Features, features, f"{where}.features")
        self._noise = section(Noise, noise, f"{where}.noise")
        self._masks = section(SpecAugment, spec_augment, f"{where}.spec_augment")
        is_list = isinstance(speeds, list | tuple) and speeds
        are_speeds = is_list and all(is_number(each) and 0.5 <= each <= 2 for each in speeds)
        wanted = "a list of numbers from 0.5 to 2, such as [0.9,1,1.1]"
        require(are_speeds, f"{where}.speeds", speeds, wanted)
        if max_seconds not in (None, 0):
            check_limit(f"{where}.max_seconds", max_seconds)
        check_switch(f"{where}.cache_features", cache_features)
        check_switch("data.stored_features", stored_features)
        check_switch("data.skip_bad", skip_bad)
        check_switch("data.allow_commands", allow_commands)
        self._speeds, self._given = list(speeds), vocabulary
        self._caching, self._may_use_stored = cache_features, stored_features
        self._name = short_hash(_VERSION, type(self).__name__, self.paths, os.getcwd())
        choices = (training, self._units, self._asked, speeds, self._noise, max_seconds, vocabulary)
        key = short_hash(self._name, choices, stored_features, skip_bad, allow_commands, encoding)
        self._place = cache_folder() / "speech" / f"{key}.json"
        longest = min(max_seconds or LONGEST_SECONDS, LONGEST_SECONDS)
        self._validation = Validation(
            some(self.paths, 3), self._place, training, self._speeds, longest, skip_bad
        )

    @abstractmethod
    def utterances(self) -> Iterable[Utterance]: ...

    def read_audio(self, utterance: Utterance) -> tuple[np.ndarray, int]:
        """By default a source is an origin and a start."""
        origin, start = utterance.source
        return audio.read(origin, start, utterance.seconds)

    def read_stored(self, utterance: Utterance) -> Tensor:
        raise NotImplementedError

    def lengths(self, origins: Iterable[audio.Origin]) -> list[float | str]:
        return audio.lengths(origins, self._place.with_name(f"{self._name}.lengths"))

    def prepare(self) -> None:
        self._place.parent.mkdir(parents=True, exist_ok=True)
        validation, features = self._validation, replace(self._asked, stored=False)
        found = validation.ordered(list(self.utterances()))
        if self._may_use_stored:
            features = validation.features(found, self._asked, bool(self._noise.path))
        if not features.stored:
            features.check_computable(f"The audio of {validation.name} cannot be used")
        found = validation.complete(found, features)
        texts = [utterance.text or "" for utterance in found]
        vocabulary = restored(self._given) if self._given else self._units.vocabulary(texts)
        index = vars(self)["_index"] = Index(self._place)
        index.write(
            validation.examples(found, features, vocabulary), asdict(features), vocabulary.saved
        )
        if noises := self._noise.files:
            notes = self._place.with_name(f"{short_hash(_VERSION, noises)}.lengths")
            self._noise.check(audio.lengths(noises, notes))
        if self._cache:
            self._cache.fill(self._computed)

    @cached_property
    def _index(self) -> Index:
        if not self._place.exists():
            self.prepare()
        return Index(self._place)

    @cached_property
    def _features(self) -> Features:
        return Features(**self._index.facts["features"])

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return restored(self._index.vocabulary())

    @cached_property
    def _cache(self) -> FeatureCache | None:
        if not self._caching or self._features.stored:
            return None
        # The lengths' notes hold each audio file's size and time.
        notes = self._place.with_name(f"{self._name}.lengths")
        stamp = short_hash(
            self._features, self._speeds, notes.exists() and notes.stat().st_mtime_ns
        )
        file = self._index.file(f".{stamp}.features")
        return FeatureCache(file, self._index.table[:, FRAMES], self._features.bins)

    def __len__(self) -> int:
        return len(self._index.table)

    def sizes(self) -> np.ndarray:
        return self._index.table[:, FRAMES] * self._features.shift

    def fingerprint(self) -> str:
        return f"{self._index.facts['fingerprint']} {len(self._noise.files)}"

    def metadata(self) -> dict[str, Any]:
        return {"features": asdict(self._features), "vocabulary": self._vocabulary.saved}

    def example_name(self, index: int) -> str:
        return at_speed(self._index[index].id, self._speed(index))

    def _speed(self, index: int) -> float:
        return 1 if self._features.stored else self._speeds[self._index.table[index, SPEED]]

    def __getitem__(self, index: int) -> tuple[Tensor, str, str]:
        utterance = self._index[index]
        if self._features.stored:
            frames = self.read_stored(utterance)
        elif (noisy := self._noise.is_due()) or not self._cache:
            frames = self._computed(index, noisy)
        else:
            frames = self._cache[index]
        frames = self._features.normalised(frames)
        self._masks.apply(frames)
        return frames, utterance.id, " ".join(words_of(utterance.text or ""))

    def _computed(self, index: int, noisy: bool = False) -> Tensor:
        utterance, speed, rate = self._index[index], self._speed(index), self._features.sample_rate
        try:
            samples, own_rate = self.read_audio(utterance)
            if len(samples) / own_rate < utterance.seconds - SLACK_SECONDS:
                raise OSError("it is cut short")
        except OSError as error:
            raise UsageError(f"The audio of {utterance.id} cannot be read: {error}") from error
        count = round(utterance.seconds / speed * rate)
        samples = audio.resampled(samples, own_rate * speed, rate)[:count]
        if len(samples) < count:
            samples = np.pad(samples, (0, count - len(samples)))
        return self._features.of(self._noise.mixed_into(samples, rate) if noisy else samples)

    def collate(self, examples: list[tuple[Tensor, str, str]]) -> dict[str, Any]:
        features, ids, texts = map(list, zip(*examples, strict=True))
        targets = self._vocabulary.targets([text.split() for text in texts])
        return {**padded(features), "ids": ids, "texts": texts, "targets": targets}
