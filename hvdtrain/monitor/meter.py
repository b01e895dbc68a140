"""Rank 0's running account of the job's speed, and when to speak of it."""

import copy
import logging
import math
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hvdtrain.data.plan import Step
from hvdtrain.monitor.diagnosis import Diagnoser, Diagnosis
from hvdtrain.monitor.noise_scale import NoiseScale
from hvdtrain.monitor.timings import Column, Timings

log = logging.getLogger(__name__)

# The first steps start workers and fill caches.
_WARM_UP_STEPS = 3
_VERDICT_STEPS, _FIRST_VERDICT_SECONDS, _VERDICT_SECONDS = 10, 5, 20


@dataclass
class Measured:
    """A step's figures. `timings` has each rank's row of the clock, for the step before.

    `squares` has the count and the squared gradient norm of each microbatch that was measured.
    """

    step: Step
    number: int
    count: float
    grad_norm: float
    timings: np.ndarray
    squares: list[tuple[float, float]]


@dataclass
class _Span:
    """Some steps' timings, and what was trained on in them."""

    timings: Timings
    examples: int = 0
    size: float = 0
    cost: float = 0

    def add(self, rows: np.ndarray, step: Step) -> None:
        self.timings.add(rows)
        self.examples += step.examples
        self.size, self.cost = self.size + step.size, self.cost + step.cost

    def since(self, earlier: "_Span") -> "_Span":
        amounts = (
            self.examples - earlier.examples,
            self.size - earlier.size,
            self.cost - earlier.cost,
        )
        return _Span(self.timings.since(earlier.timings), *amounts)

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
    """`unit` is what the examples' sizes count, if they have any, and `examples` their number.

    `flops` is what one unit costs, and `peak` the FLOP/s of all GPUs, where those are known.
    """

    def __init__(
        self,
        diagnose: Diagnoser,
        unit: str | None,
        examples: float = math.inf,
        flops: float | None = None,
        peak: float | None = None,
    ) -> None:
        self._examples, self._flops, self._peak = examples, flops, peak
        self._diagnose, self._unit, self._ranks = diagnose, unit, len(diagnose.placements)
        self._whole = _Span(Timings(self._ranks))
        # The whole, as it was after the warm-up, at the last verdict, and at the last line.
        self._warm = self._reviewed = self._logged = copy.deepcopy(self._whole)
        self._noise, self._started = NoiseScale(), time.monotonic()
        self._before: Step | None = None
        self._step = 0
        self._said: Diagnosis | None = None
        self._next_line, self._next_look = 0.0, self._started + _FIRST_VERDICT_SECONDS

    def add(self, measured: Measured) -> None:
        step, whole = measured.step, self._whole
        if measured.squares:
            self._noise.add(measured.squares, measured.count, measured.grad_norm, step.examples)
        if self._before:  # timings arrive a step late
            whole.add(measured.timings, self._before)
        self._before, self._step = step, measured.number
        if whole.timings.steps == _WARM_UP_STEPS:
            self._warm = self._reviewed = copy.deepcopy(whole)
        unreviewed = whole.timings.steps - self._reviewed.timings.steps
        if unreviewed >= _VERDICT_STEPS and time.monotonic() >= self._next_look:
            self._review()

    def _review(self) -> None:
        recent, said = self._whole.since(self._reviewed).timings, self._said
        found = self._diagnose(recent, self._step)
        if not said or not found.has_the_cause_of(said):
            log.info(found.text)
        self._said, self._reviewed = found, copy.deepcopy(self._whole)
        self._next_look = time.monotonic() + _VERDICT_SECONDS

    def _speed(self, span: _Span) -> dict[str, Any]:
        return span.speed(self._unit) | self._of_flops(span.size / span.timings.training_seconds)

    def _of_flops(self, rate: float) -> dict[str, float]:
        figures = {"flops_per_second": rate * self._flops} if self._flops else {}
        if figures and self._peak:
            figures["peak_flops_share"] = figures["flops_per_second"] / self._peak
        return {name: float(f"{x:.4g}") for name, x in figures.items()}

    def describe_rate(self, rate: float) -> str:
        """Return what the screen says of that many units a second."""
        share = self._of_flops(rate).get("peak_flops_share")
        tokens = f"  {rate:,.0f} tokens/s" if self._unit == "tokens" else ""
        return tokens + (f"  {share:.1%} of peak FLOPs" if share else "")

    def for_line(self) -> dict[str, Any]:
        """Return the speed since it was last asked for, at most once a second."""
        now = time.monotonic()
        if now < self._next_line or self._whole.timings.steps == self._logged.timings.steps:
            return {}
        speed, estimate = self._speed(self._whole.since(self._logged)), self._noise.estimate()
        self._logged, self._next_line = copy.deepcopy(self._whole), now + 1
        return {"speed": speed, **({"noise_scale": estimate.examples} if estimate else {})}

    def finish(self, last: np.ndarray, closing: np.ndarray, ready: list[float]) -> dict[str, Any]:
        """Take the last step's timings, and those of what followed it. Gives the final verdict."""
        if not self._before:
            return {}
        self._whole.add(last, self._before)
        steady = self._whole.since(self._warm).timings
        self._said = self._diagnose(steady, self._step)
        summary = self.summary()
        self._whole.timings.add(closing, is_step=False)
        summary["timing"]["ranks"] = self._whole.timings.by_rank()
        summary["timing"]["steady"]["gradients_ready"] = ready
        if steady.steps >= _VERDICT_STEPS:
            log.info(self._said.text)
        if summary["noise_scale"]:
            log.info(summary["noise_scale"]["text"])
        return summary

    def summary(self) -> dict[str, Any]:
        steady, estimate, noise = self._whole.since(self._warm), self._noise.of_whole_run(), None
        if estimate and steady.timings.steps:
            noise = {
                **asdict(estimate),
                "examples": min(estimate.examples, self._examples),
                "text": estimate.advice(steady.examples / steady.timings.steps, self._examples),
            }
        phases = {name: float(s.mean()) for name, s in steady.timings.phases().items()}
        return {
            "diagnosis": self._said and asdict(self._said),
            "noise_scale": noise,
            "speed": self._speed(steady) if steady.timings.steps else {},
            "timing": {
                "seconds": time.monotonic() - self._started,
                "steps": self._whole.timings.steps,
                "ranks": self._whole.timings.by_rank(),
                # After the warm-up, and the mean of the ranks: what hvdtrain plan predicts from.
                "steady": {
                    **phases,
                    "backward": float(steady.timings[Column.BACKWARD].mean()),
                    "steps": steady.timings.steps,
                    "seconds": steady.timings.seconds,
                    "cost": steady.cost / self._ranks,
                    "sync": self._diagnose.config.sync.method,
                },
            },
        }
