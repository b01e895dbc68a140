"""Pronunciations, from a file's entries or from spelling. Phone 0 is CTC's blank."""

import itertools
from collections.abc import Iterable

SILENCE = 1
UNKNOWN_WORD = "<unk>"
NOT_WORDS = {"!sil": "SIL", "<spoken_noise>": "SPN", UNKNOWN_WORD: "SPN"}

Pronunciation = tuple[int, ...]


def spelt(texts: Iterable[str]) -> list[str]:
    words = {word for text in texts for word in text.split()}
    return [" ".join([word, *word]) for word in sorted(words - NOT_WORDS.keys())]


class Lexicon:
    def __init__(self, entries: list[str]) -> None:
        rows = [entry.split() for entry in entries if entry]
        given = {row[0] for row in rows}
        rows += [[word, phone] for word, phone in NOT_WORDS.items() if word not in given]
        others = {phone for row in rows for phone in row[1:]} - {"SIL"}
        self.phones = ["SIL", *sorted(others)]
        ids = {phone: number for number, phone in enumerate(self.phones, SILENCE)}
        self.words: dict[str, list[Pronunciation]] = {}
        for word, *phones in rows:
            self.words.setdefault(word, []).append(tuple(map(ids.__getitem__, phones)))

    def pronunciations(self, word: str) -> list[Pronunciation]:
        return self.words.get(word) or self.words[UNKNOWN_WORD]

    def fits(self, words: list[str], frames: int) -> bool:
        """Has any pronunciation a frame for each phone, and one between equal neighbours?"""
        choices = list(map(self.pronunciations, words))
        if 2 * sum(len(each[0]) for each in choices) <= frames:
            return True
        least = {0: 0}  # frames, by the last phone
        for each in choices:
            before, least = least, {}
            for phones in each:
                start = min(used + (last == phones[0]) for last, used in before.items())
                end = start + len(phones) + sum(a == b for a, b in itertools.pairwise(phones))
                least[phones[-1]] = min(end, least.get(phones[-1], end))
        return min(least.values()) <= frames
