"""An ARPA language model as the arcs of a weighted acceptor."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from hvdtrain import UsageError
from hvdtrain.data.formats.text_files import read_lines
from hvdtrain.text import some

log = logging.getLogger(__name__)

Words = tuple[str, ...]
# From, to, word number and cost. A word of None ends the sentence, and 0 backs off.
Arc = tuple[int, int, int | None, float]


def arcs(path: Path, numbers: Mapping[str, int]) -> Iterator[Arc]:
    """Yield the arcs of those n-grams whose words all have numbers. State 0 is the start."""
    states: dict[Words, int] = {("<s>",): 0, (): 1}

    def nearest(words: Words) -> int:
        return next(states[words[n:]] for n in range(len(words) + 1) if words[n:] in states)

    start_cost, known = 0.0, 0
    for words, cost, backoff in _ngrams(path):
        if words == ("<s>",):
            start_cost = backoff or 0.0
        elif (history := states.get(words[:-1])) is None:
            continue
        elif words[-1] == "</s>":
            yield history, history, None, cost
        elif words[-1] in numbers:
            known += 1
            if backoff is not None and words not in states:
                states[words] = len(states)
                yield states[words], nearest(words[1:]), 0, backoff
            yield history, nearest(words), numbers[words[-1]], cost
    if not known:
        raise UsageError(f"{path} has no word of the lexicon. Check model.lm and model.units.path.")
    yield 0, 1, 0, start_cost


def _ngrams(path: Path) -> Iterator[tuple[Words, float, float | None]]:
    """Yield words, their cost, and that of backing off from them, which the highest order lacks."""
    order = highest = negative = 0
    positive: list[int] = []
    for number, line in enumerate(read_lines(path), 1):
        fields = line.lower().split()
        if fields == ["\\end\\"] and order:
            if positive:
                fault = f"{path}, line {some(positive, 3)}, has a log-probability above 0."
                # Smoothing gives a few. Costs or plain probabilities give nothing else.
                if len(positive) > negative:
                    raise UsageError(f"{fault} Make the language model again, with log10.")
                log.warning(f"{fault} It is used as it is.")
            return
        if not order and (count := re.match(r"\s*ngram\s+(\d+)\s*=", line.lower())):
            highest = max(highest, int(count[1]))
        elif len(fields) == 1 and (heading := re.fullmatch(r"\\(\d+)-grams:", fields[0])):
            if (order := int(heading[1])) > highest:
                raise UsageError(
                    f"{path}, line {number}, starts {order}-grams, but its \\data\\ section has no "
                    f"'ngram {order}=COUNT'. Add that line."
                )
        elif fields and order:
            try:
                logs = (float(x.replace(",", ".")) for x in (fields[0], *fields[order + 1 :]))
                cost, *backoff = (-math.log(10) * x for x in logs)
                if len(fields) <= order or len(backoff) > 1 or math.isnan(cost + sum(backoff)):
                    raise ValueError
            except ValueError:
                raise UsageError(
                    f"{path}, line {number}, is not a {order}-gram with its log-probability. "
                    "Make the language model again."
                ) from None
            if cost < -1e-3:
                positive.append(number)
            negative += cost > 0
            yield tuple(fields[1 : order + 1]), cost, sum(backoff) if order < highest else None
    fault = "is cut short: it has no \\end\\" if order else "is not an ARPA text file"
    raise UsageError(f"{path} {fault}. Check model.lm.")
