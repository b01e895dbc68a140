"""Made-up corpora with the same bytes on every machine. The samples hold their fingerprints.

Each function fills a folder, and returns the overrides that name it and some inputs to predict.
"""

import random
import struct
import wave

NUMBERS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}
PERIODS = {"LOW": 20, "MID": 8, "HIGH": 4}


def _sentence(draw, words, most):
    return [list(words)[int(len(words) * draw())] for _ in range(1 + int(most * draw()))]


def pairs(folder):
    draw = random.Random(0).random
    for name, count in (("train", 200), ("val", 6)):
        sentences = [_sentence(draw, NUMBERS, 6) for _ in range(count)]
        lines = [f"{' '.join(s)}\t{' '.join(NUMBERS[word] for word in s)}\n" for s in sentences]
        (folder / f"{name}.tsv").write_text("".join(lines), encoding="utf-8")
    (folder / "new.en").write_text("five one\ntwo\nthree four two\n")
    return [f"data.{name}.path={folder}/{name}.tsv" for name in ("train", "val")], ["new.en"]


def _tone(draw, period):
    """A noisy sawtooth of about a quarter of a second."""
    times = range(1600 + int(800 * draw()))
    return [12000 * (time % period) // period - 6000 + int(600 * draw()) for time in times]


def speech(folder):
    draw = random.Random(0).random
    for name, count in (("train", 40), ("val", 4)):
        place = folder / name
        place.mkdir()
        texts = {f"u{number:02d}": _sentence(draw, PERIODS, 3) for number in range(count)}
        for key, words in texts.items():
            samples = [sample for word in words for sample in _tone(draw, PERIODS[word])]
            with wave.open(str(place / f"{key}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes(struct.pack(f"<{len(samples)}h", *samples))
        (place / "wav.scp").write_text("".join(f"{key} {key}.wav\n" for key in texts))
        (place / "text").write_text("".join(f"{k} {' '.join(w)}\n" for k, w in texts.items()))
    paths = [f"data.{name}.path={folder}/{name}" for name in ("train", "val")]
    return paths, ["val/u00.wav", "val/u01.wav"]


def none(folder):
    return [], []
