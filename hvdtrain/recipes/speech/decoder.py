"""From phones' scores to words: Kaldi's search over CTC's topology, a lexicon and a grammar."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from hvdtrain import UsageError
from hvdtrain.files import cache_folder, short_hash
from hvdtrain.recipes.extras import optional
from hvdtrain.recipes.speech import arpa
from hvdtrain.recipes.speech.lexicon import NOT_WORDS, SILENCE, Pronunciation
from hvdtrain.recipes.speech.vocabulary import Phones

_VERSION = 2
_LEAST_ACTIVE, _MOST_ACTIVE = 30, 10_000


class Decoder:
    """With no language model, all words are equally likely. The graph is built once per disk."""

    def __init__(self, vocabulary: Phones, lm: Path | None, lm_weight: float, beam: float) -> None:
        self._lexicon, self._beam = vocabulary.lexicon, beam
        self._words = ["", *(word for word in self._lexicon.words if word not in NOT_WORDS)]
        optional("kaldi_decoder", "speech")
        try:
            stamp = lm and (str(lm.resolve()), lm.stat().st_size, lm.stat().st_mtime_ns)
        except OSError as error:
            raise UsageError(
                f"model.lm cannot be read: {error}. Check it on every host."
            ) from error
        entries = hashlib.sha256(vocabulary.saved["entries"]).hexdigest()
        self._file = (
            cache_folder() / "speech" / f"{short_hash(_VERSION, entries, stamp, lm_weight)}.fst"
        )
        if not self._file.exists():
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._file.with_suffix(".lock")):
                if not self._file.exists():
                    self._build(lm, lm_weight)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_graph"}

    def words(self, scores: np.ndarray) -> list[str]:
        """Return the best path's words, given log-probabilities (time, classes)."""
        if not np.isfinite(scores).all():
            return []
        library = optional("kaldi_decoder", "speech")
        options = library.FasterDecoderOptions(self._beam, _MOST_ACTIVE, _LEAST_ACTIVE)
        search = library.FasterDecoder(self._graph, options)
        search.decode(library.DecodableCtc(np.ascontiguousarray(scores)))
        found, path = search.get_best_path()
        numbers = _fsts().get_linear_symbol_sequence(path)[2] if found else []
        return [self._words[number] for number in numbers]

    @cached_property
    def _graph(self) -> Any:
        return _fsts().StdVectorFst.read(str(self._file))

    def _build(self, lm: Path | None, lm_weight: float) -> None:
        library = _fsts()
        lexicon, last_mark = self._lexicon_graph()
        words = _composed(lexicon, self._grammar(lm, lm_weight))
        library.determinize_star(words)
        library.minimize_encoded(words)
        staging = self._file.with_suffix(f".{os.getpid()}")
        if not _composed(self._topology(last_mark), words).write(str(staging)):
            staging.unlink(missing_ok=True)
            raise UsageError(f"{self._file} cannot be written. Free space, or set HVDTRAIN_CACHE.")
        staging.replace(self._file)

    def _topology(self, last_mark: int) -> Any:
        """State n has just seen class n. Input labels are classes plus 1, since 0 means none."""
        classes = range(len(self._lexicon.phones) + 1)
        arcs = [(a, b, b + 1, b * (a != b), 0.0) for a in classes for b in classes]
        marks = [
            (a, a, 0, mark, 0.0) for a in classes for mark in range(len(classes), last_mark + 1)
        ]
        return _fst(arcs + marks, dict.fromkeys(classes, 0.0))

    def _lexicon_graph(self) -> tuple[Any, int]:
        """Each pronunciation ends in a mark that tells it from others, to allow determinising.

        State 0 is before the optional silence, and 1 after it. The first mark is for backing off.
        """
        backing_off, half = len(self._lexicon.phones) + 1, math.log(2)
        arcs = [(0, 1, 0, 0, half), (0, 2, SILENCE, 0, half), (2, 1, backing_off + 1, 0, 0.0)]
        arcs.append((1, 1, backing_off, len(self._words), 0.0))
        seen, states = Counter[Pronunciation]([(SILENCE,)]), 3
        for number, word in enumerate(self._words[1:], 1):
            for phones in self._lexicon.words[word]:
                seen[phones] += 1
                path = [1, *range(states, states + len(phones)), 0]
                labels, states = [*phones, backing_off + seen[phones]], states + len(phones)
                arcs += [
                    (path[n], path[n + 1], x, number * (n == 0), 0.0) for n, x in enumerate(labels)
                ]
        return _fst(arcs, {1: 0.0}), backing_off + max(seen.values())

    def _grammar(self, lm: Path | None, weight: float) -> Any:
        numbers = {word: number for number, word in enumerate(self._words) if number}
        evenly = [(0, 0, number, math.log(len(numbers))) for number in numbers.values()]
        given: Iterable[arpa.Arc] = arpa.arcs(lm, numbers) if lm else [*evenly, (0, 0, None, 0)]
        arcs, finals = [], {}
        for start, end, word, cost in given:
            if word is None:
                finals[start] = cost * weight
            else:
                arcs.append((start, end, word or len(self._words), word, cost * weight))
        if not finals:
            raise UsageError(f"{lm} has no </s>, so no sentence can end. Check model.lm.")
        return _fst(arcs, finals)


def _fsts() -> Any:
    return optional("kaldifst", "speech")


def _fst(arcs: list[tuple[int, int, int, int, float]], finals: dict[int, float]) -> Any:
    """Make a graph of (from, to, input, output, cost) that starts in state 0."""
    library = _fsts()
    graph = library.StdVectorFst()
    for _ in range(1 + max([*finals, *(max(arc[:2]) for arc in arcs)])):
        graph.add_state()
    graph.start = 0
    for start, end, given, written, cost in arcs:
        graph.add_arc(start, library.StdArc(given, written, cost, end))
    for state, cost in finals.items():
        graph.set_final(state, cost)
    return graph


def _composed(left: Any, right: Any) -> Any:
    _fsts().arcsort(left, sort_type="olabel")
    _fsts().arcsort(right, sort_type="ilabel")
    return _fsts().compose(left, right)
