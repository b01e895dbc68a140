"""The gradient noise scale (McCandlish et al. 2018), from gradients of two sizes.

A sum over a count c has an expected squared norm of c² signal + c noise. The ranks' first
microbatches give one such equation and the whole step another. The scale is noise / signal.
"""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

_LEAST_SAMPLES, _MOST_SAMPLES = 16, 512


@dataclass(frozen=True)
class Estimate:
    """In examples. With `at_least`, the signal is lost in the noise, and this is a lower bound."""

    examples: float
    at_least: bool

    def advice(self, step: float) -> str:
        """Steps to a given loss go as 1 + scale / step."""
        saved = 1 - (1 + self.examples / (2 * step)) / (1 + self.examples / step)
        if saved >= 0.35:
            worth = "a larger step still pays"
        elif self.at_least:
            worth = "it is too early to tell whether a larger step pays"
        else:
            worth = f"a larger step pays {'in part' if saved >= 0.2 else 'little'}"
        rounded, about = float(f"{self.examples:.2g}"), "at least" if self.at_least else "about"
        return (
            f"The gradient noise scale is {about} {rounded:,.10g} examples, and a step has "
            f"{step:,.0f}: {worth}. Twice the step would take {about} {saved:.0%} fewer steps "
            "(50% at best)."
        )


class NoiseScale:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MOST_SAMPLES)

    def add(
        self, parts: list[tuple[float, float]], count: float, norm: float, examples: int
    ) -> None:
        """`parts` are counts with their sums' squared norms; `norm` is of the step's mean."""
        counted = sum(part for part, _ in parts)
        if not counted or (size := sum(part**2 for part, _ in parts) / counted) >= count * 0.99:
            return
        per_count = sum(square for _, square in parts) / counted
        signal = (norm**2 * count - per_count) / (count - size)
        if math.isfinite(signal):
            self._samples.append((signal, (per_count - signal * size) * examples / count))

    def estimate(self) -> Estimate | None:
        """Use the later half of the samples: the scale grows as training goes on."""
        if len(self._samples) < _LEAST_SAMPLES:
            return None
        early = 0 if len(self._samples) == _MOST_SAMPLES else len(self._samples) // 2
        signals, noises = np.array(self._samples)[early:].T
        signal, error = signals.mean(), signals.std() / math.sqrt(len(signals))
        unclear = bool(signal < 2 * error)
        signal = max(signal, 0) + 2 * error if unclear else signal
        return Estimate(float(max(noises.mean(), 0) / signal), unclear) if signal > 0 else None
