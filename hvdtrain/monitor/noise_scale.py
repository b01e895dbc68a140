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

    def advice(self, step: float, data: float = math.inf) -> str:
        """Steps to a given loss go as 1 + scale / step. Both `step` and `data` count examples."""
        if self.examples >= data or 2 * step > data:
            return (
                f"The global batch is {step:,.0f} of the {data:,} training examples. They are too "
                "few to estimate whether a larger batch would train in fewer steps."
            )
        saved = 1 - (1 + self.examples / (2 * step)) / (1 + self.examples / step)
        if saved >= 0.35:
            worth = "a larger batch still pays"
        elif self.at_least:
            worth = "it is too early to tell whether a larger batch pays"
        else:
            worth = f"a larger batch pays {'in part' if saved >= 0.2 else 'little'}"
        rounded, about = float(f"{self.examples:.2g}"), "at least" if self.at_least else "about"
        gain = (
            f" Doubling the global batch would reach the same loss in {about} {saved:.0%} fewer "
            "steps (50% at best)."
        )
        return (
            f"The gradient noise scale is {about} {rounded:,.10g} examples and an average step "
            f"has {step:,.0f}, so {worth}.{gain * (saved >= 0.35 or not self.at_least)}"
        )


class NoiseScale:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MOST_SAMPLES)
        # Over all samples: their number, and the sums of the signals, their squares and the noises.
        self._sums = np.zeros(4)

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
            noise = (per_count - signal * size) * examples / count
            self._samples.append((signal, noise))
            self._sums += (1, signal, signal * signal, noise)

    def estimate(self) -> Estimate | None:
        """Use the later half of the samples: the scale grows as training goes on."""
        if len(self._samples) < _LEAST_SAMPLES:
            return None
        early = 0 if len(self._samples) == _MOST_SAMPLES else len(self._samples) // 2
        signals, noises = np.array(self._samples)[early:].T
        return _estimate(signals.mean(), signals.var(), noises.mean(), len(signals))

    def of_whole_run(self) -> Estimate | None:
        """Late samples alone would mislead: once the data is learnt, no signal is left."""
        if (count := self._sums[0]) < _LEAST_SAMPLES:
            return None
        signal, square, noise = self._sums[1:] / count
        return _estimate(signal, max(square - signal * signal, 0), noise, count)


def _estimate(signal: float, variance: float, noise: float, samples: float) -> Estimate | None:
    error = math.sqrt(variance / samples)
    unclear = bool(signal < 2 * error)
    signal = max(signal, 0) + 2 * error if unclear else signal
    return Estimate(float(max(noise, 0) / signal), unclear) if signal > 0 else None
