"""Chats and preference pairs made from Multi30k, for the long tests and the benchmarks."""

import gzip
import itertools
import json
import random


def pairs(folder, split):
    """Return the (English, German) sentences of a split."""
    sides = []
    for language in ("en", "de"):
        with gzip.open(folder / f"{split}.{language}.gz", "rt", encoding="utf-8") as file:
            sides.append(file.read().strip().split("\n"))
    return list(zip(*sides, strict=True))


def question(english):
    return {"role": "user", "content": f"Translate into German: {english}"}


def answer(german):
    return {"role": "assistant", "content": german}


def chats(sentences, count, turns=(1, 1, 1, 2, 2, 3, 5, 8)):
    """Each has one of those numbers of sentences to translate, so their lengths are mixed."""
    chance, left = random.Random(0), iter(sentences)
    for _ in range(count):
        chosen = [next(left) for _ in range(chance.choice(turns))]
        yield {"messages": [m for en, de in chosen for m in (question(en), answer(de))]}


def preferences(sentences, count):
    """The rejected answer is the translation of the next sentence."""
    for (english, german), (_, other) in itertools.pairwise(sentences[: count + 1]):
        yield {
            "prompt": [question(english)],
            "chosen": [answer(german)],
            "rejected": [answer(other)],
        }


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
