"""Decide which of a set's utterances are used and with which features, and say so."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from hvdtrain import UsageError
from hvdtrain.files import replace_file
from hvdtrain.recipes.speech.audio import NO_SAMPLES
from hvdtrain.recipes.speech.batches import LEAST_FRAMES, LONGEST_SECONDS
from hvdtrain.recipes.speech.features import Features
from hvdtrain.recipes.speech.index import Utterance
from hvdtrain.recipes.speech.vocabulary import Vocabulary, words_of
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)


@dataclass
class _Findings:
    listed: dict[str, list[str]] = field(default_factory=dict)

    def add(self, reason: str, name: str) -> None:
        self.listed.setdefault(reason, []).append(name)

    def describe(self, file: Path) -> str:
        """Name the first few of each kind, and write all to a file."""
        listed = self.listed.items()
        replace_file(file, "".join(f"{why}\t{name}\n" for why, names in listed for name in names))
        lines = [
            f"\n  {plural(len(ids), 'utterance')} with {why}: {some(ids, 5)}" for why, ids in listed
        ]
        return "".join(lines) + f"\n  {file} lists them all."


@dataclass(frozen=True)
class Validation:
    """`name` is the set's, for messages. Full lists are written beside `place`."""

    name: str
    place: Path
    training: bool
    speeds: list[float]
    longest: float
    skip_bad: bool

    def ordered(self, utterances: list[Utterance]) -> list[Utterance]:
        if not utterances:
            raise UsageError(f"{self.name} holds no utterances. Check the path.")
        if twice := [name for name, n in Counter(each.id for each in utterances).items() if n > 1]:
            raise UsageError(
                f"{self.name} has repeated utterance ids: {some(twice)}. Keep one of each."
            )
        return sorted(utterances, key=lambda utterance: utterance.id)

    def features(self, found: list[Utterance], asked: Features, noisy: bool) -> Features:
        """Use stored features, unless there is audio and a reason to prefer it."""
        kinds, with_audio = (
            Counter(u.stored for u in found if u.stored),
            sum(not u.fault for u in found),
        )
        stored, count = kinds.most_common(1)[0] if kinds else (None, 0)
        if not stored or count < with_audio:
            return replace(asked, stored=False)
        if not self.training:
            if not (_alike(stored, asked) or with_audio):
                raise UsageError(
                    f"{self.name} has no audio, and its {stored.kind} features have {stored.bins} "
                    f"bins every {stored.shift} s. The model takes {asked.kind} ones, with "
                    f"{asked.bins} every {asked.shift} s. Name cuts with those, or with audio."
                )
            used = _alike(stored, asked) and (asked.stored or count > with_audio)
            # A warning only, since older checkpoints call any stored features log-mel.
            if used and stored.kind != asked.kind:
                log.warning(
                    f"{self.name} has {stored.kind} features, but the model's are {asked.kind}, so "
                    "its scores may mean nothing. data.stored_features=false uses the audio."
                )
            return replace(asked, stored=used)
        if self.speeds != [1] or noisy:
            if with_audio == count:
                return replace(asked, stored=False)
            log.warning(
                f"{self.name} has features without audio, so data.train.speeds and "
                "data.train.noise have no effect."
            )
        if stored.extractor:
            log.warning(
                f"{self.name} has stored {stored.extractor} features, not log-mel, so the model "
                "will take only those, and no audio. data.stored_features=false computes log-mel."
            )
        else:
            log.info(f"{self.name} has stored features, of {stored.bins} bins, and they are used.")
        return replace(stored, normalize=asked.normalize, stored=True)

    def complete(self, found: list[Utterance], features: Features) -> list[Utterance]:
        """Return those with both sound and a transcript. Others are refused, unless `skip_bad`."""
        bad, good = _Findings(), []
        kinds = Counter(each.stored.kind for each in found if each.stored)
        usual = max(kinds, key=kinds.__getitem__, default=None)
        for utterance in found:
            if features.stored and not _alike(utterance.stored, features):
                bad.add(f"no stored features of {features.bins} bins", utterance.id)
            elif features.stored and utterance.stored and utterance.stored.kind != usual:
                bad.add(f"{utterance.stored.kind} features among {usual} ones", utterance.id)
            elif utterance.fault and not features.stored:
                bad.add("no audio", f"{utterance.id} ({utterance.fault})")
            elif utterance.text is None:
                bad.add("no transcript", utterance.id)
            elif utterance.text_fault:
                bad.add(utterance.text_fault, utterance.id)
            elif utterance.seconds > LONGEST_SECONDS and not self.training:
                bad.add(f"over {LONGEST_SECONDS} s of audio", utterance.id)
            else:
                good.append(utterance)
        if bad.listed:
            report = f"{self.name} has{bad.describe(self.place.with_suffix('.bad'))}"
            if not (self.skip_bad and good):
                remedy = ", or leave them out with data.skip_bad=true" if good else ""
                raise UsageError(f"{report}\nCorrect them{remedy}.")
            log.warning(f"{report} They are left out, as data.skip_bad allows.")
        return good

    def examples(
        self, found: list[Utterance], features: Features, vocabulary: Vocabulary
    ) -> list[tuple[Utterance, int, int]]:
        """Return each example's utterance, the number of its speed, and its frames."""
        examples, unusable, counts = [], _Findings(), Counter[str]()
        for utterance in found:
            counts.update(words := words_of(utterance.text or ""))
            for number, speed in enumerate([1.0] if features.stored else self.speeds):
                frames = _frames(utterance, speed, features)
                if self.training and (
                    reason := self._why_unusable(words, frames, features, vocabulary)
                    if utterance.seconds
                    else NO_SAMPLES
                ):
                    unusable.add(reason, at_speed(utterance.id, speed))
                else:
                    examples.append((utterance, number, frames))
        if unusable.listed:
            report = f"{self.name}:{unusable.describe(self.place.with_suffix('.unusable'))}"
            if not examples:
                raise UsageError(f"Nothing can be learnt from {report}")
            log.warning(f"Left out of {report}")
        if empty := [utterance.id for utterance, _, _ in examples if not utterance.seconds]:
            log.warning(f"Scored as silence in {self.name}: {some(empty, 5)}, with {NO_SAMPLES}.")
        if unknown := [word for word, _ in counts.most_common() if not vocabulary.knows(word)]:
            share = sum(map(counts.__getitem__, unknown)) / counts.total()
            log.warning(
                f"{share:.2%} of the words of {self.name} are not in the model's vocabulary: "
                f"{some(unknown, 5)}."
            )
        return examples

    def _why_unusable(
        self, words: list[str], frames: int, features: Features, vocabulary: Vocabulary
    ) -> str | None:
        if not words:
            return "an empty transcript"
        if frames * features.shift > self.longest + 1e-6:
            return f"audio longer than data.train.max_seconds={self.longest:g}"
        if frames < LEAST_FRAMES:
            return f"under {LEAST_FRAMES * features.shift:g} s of audio"
        if not vocabulary.fits(words, frames):
            return "a transcript too long for its frames or for model.units.max_length"
        return None


def at_speed(name: str, speed: float) -> str:
    return name if speed == 1 else f"{name}@{speed:g}"


def _alike(stored: Features | None, features: Features) -> bool:
    return stored is not None and (stored.bins, stored.shift) == (features.bins, features.shift)


def _frames(utterance: Utterance, speed: float, features: Features) -> int:
    if features.stored:
        return round(utterance.seconds / features.shift)
    return features.frames(round(utterance.seconds / speed * features.sample_rate))
