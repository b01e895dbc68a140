"""Rank 0's running account of the job's speed, and when to speak of it."""

import logging
import math
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hvdtrain.data.plan import Step
from hvdtrain.monitor.diagnosis import Diagnosis, Diagnostician
from hvdtrain.monitor.noise_scale import NoiseScale
from hvdtrain.monitor.timings import Column, Timings

log = logging.getLogger(__name__)

# The first steps start workers and fill caches.
_WARM_UP_STEPS = 3
_VERDICT_STEPS, _FIRST_VERDICT_SECONDS, _VERDICT_SECONDS = 10, 5, 20


@dataclass
class Measured:
    """A step's figures for the meter; see `Outcome` for the last two."""

    step: Step
    count: float
    grad_norm: float
    timings: np.ndarray
    squares: list[tuple[float, float]]


class _Span:
    """Some steps' timings, and what was trained on in them."""

    def __init__(self, ranks: int) -> None:
        self.timings, self.examples, self.size, self.cost = Timings(ranks), 0, 0.0, 0.0

    def add(self, rows: np.ndarray, step: Step) -> None:
        self.timings.add(rows)
        self.examples += step.examples
        self.size, self.cost = self.size + step.size, self.cost + step.cost

    def speed(self, unit: str | None) -> dict[str, Any]:
        timings = self.timings
        seconds = timings.training_seconds
        figures = {
            "steps_per_second": timings.steps / seconds,
            "examples_per_second": self.examples / seconds,
        }
        if unit:
            name = "audio_seconds" if unit == "seconds" else unit
            figures |= {
                f"{name}_per_second": self.size / seconds,
                "padding": 1 - self.size / (self.cost or math.nan),
            }
        figures |= {
            "bytes_sent": timings[Column.BYTES].mean() / timings.steps,
            "memory": timings[Column.MEMORY].max(),
            "gpu_use": timings[Column.GPU_USE].mean(),
            **{f"{name}_share": s.mean() / timings.seconds for name, s in timings.phases().items()},
        }
        return {name: float(f"{x:.4g}") for name, x in figures.items() if math.isfinite(x)}


class Meter:
    """`unit` is what the examples' sizes count, if they have any."""

    def __init__(self, diagnose: Diagnostician, unit: str | None) -> None:
        self._diagnose, self._unit, self._ranks = diagnose, unit, len(diagnose.seats)
        self._whole, self._recent = Timings(self._ranks), Timings(self._ranks)
        self._steady, self._unlogged = _Span(self._ranks), _Span(self._ranks)
        self._noise, self._started = NoiseScale(), time.monotonic()
        self._before: Step | None = None
        self._said: Diagnosis | None = None
        self._last_logged = self._next_look = 0.0

    def add(self, measured: Measured) -> None:
        if measured.squares:
            self._noise.add(
                measured.squares, measured.count, measured.grad_norm, measured.step.examples
            )
        self._add_timings(measured.timings)
        self._before = measured.step
        if self._recent.steps >= _VERDICT_STEPS and time.monotonic() >= self._next_look:
            self._review()

    def _add_timings(self, rows: np.ndarray) -> None:
        """They arrive a step late."""
        if not self._before:
            self._next_look = time.monotonic() + _FIRST_VERDICT_SECONDS
            return
        self._whole.add(rows)
        self._unlogged.add(rows, self._before)
        if self._whole.steps > _WARM_UP_STEPS:
            self._steady.add(rows, self._before)
            self._recent.add(rows)

    def _review(self) -> None:
        found, said = self._diagnose(self._recent), self._said
        if not said or (found.verdict, found.ranks) != (said.verdict, said.ranks):
            log.info(found.text)
        self._said, self._recent = found, Timings(self._ranks)
        self._next_look = time.monotonic() + _VERDICT_SECONDS

    def for_line(self) -> dict[str, Any]:
        """Return the speed since it was last asked for, at most once a second."""
        if not self._unlogged.timings.steps or (now := time.monotonic()) < self._last_logged + 1:
            return {}
        speed, estimate = self._unlogged.speed(self._unit), self._noise.estimate()
        self._unlogged, self._last_logged = _Span(self._ranks), now
        return {"speed": speed, **({"noise_scale": estimate.examples} if estimate else {})}

    def finish(self, last: np.ndarray, closing: np.ndarray) -> dict[str, Any]:
        """Take the last step's timings, and those of what followed it. Gives the final verdict."""
        if not self._before:
            return {}
        self._add_timings(last)
        self._whole.add(closing)
        steady = self._steady.timings
        self._said = self._diagnose(steady if steady.steps else self._whole)
        summary = self.summary()
        if steady.steps >= _VERDICT_STEPS:
            log.info(self._said.text)
        if summary["noise_scale"]:
            log.info(summary["noise_scale"]["text"])
        return summary

    def summary(self) -> dict[str, Any]:
        steady, estimate, noise = self._steady, self._noise.estimate(), None
        if estimate:
            noise = {
                **asdict(estimate),
                "text": estimate.advice(steady.examples / steady.timings.steps),
            }
        phases = {name: float(s.mean()) for name, s in steady.timings.phases().items()}
        return {
            "diagnosis": self._said and asdict(self._said),
            "noise_scale": noise,
            "speed": steady.speed(self._unit) if steady.timings.steps else {},
            "timing": {
                "seconds": time.monotonic() - self._started,
                "steps": self._whole.steps,
                "ranks": self._whole.by_rank(),
                # After the warm-up, and the mean of the ranks: what hvdtrain plan predicts from.
                "steady": {
                    **phases,
                    "backward": float(steady.timings[Column.BACKWARD].mean()),
                    "steps": steady.timings.steps,
                    "seconds": steady.timings.seconds,
                    "cost": steady.cost / self._ranks,
                },
            },
        }
