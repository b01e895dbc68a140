"""This rank's stopwatch. Each moment goes to exactly one timer, so they add up to the whole."""

import contextlib
import math
import resource
import time
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from hvdtrain.activity import Timer, activity
from hvdtrain.distributed.world import World
from hvdtrain.monitor.timings import Column

_GAUGE_SECONDS = 2
# The steps of a job in which gradients are timed, and the equal shares of their bytes.
_SAMPLED_STEPS, _SHARES = range(3, 32, 2), 16
_COLUMNS = {timer: Column[timer.upper()] for timer in get_args(Timer)}


class Clock:
    """A step is timed from one read from the device to the next. `last` is its row.

    On a GPU, laps are events in the stream. That read completes them, so timing never waits.
    """

    def __init__(self, device: torch.device, world: World) -> None:
        self._device, self._world, self._on_gpu = device, world, device.type == "cuda"
        self._spare: list[Any] = []
        self._gauges, self._next_gauges = [0.0, math.nan], 0.0
        self.last, self._row = [0.0] * len(Column), [0.0] * len(Column)
        self._laps: list[tuple[Timer, Any]] = []
        self._steps = 0
        # Of this step's gradients: the lap in which each came, when, and its bytes.
        self._arrivals: list[tuple[int, Any, int]] = []
        self._ready: list[np.ndarray] = []

    def start(self) -> None:
        """From now on, time each `with phase(...)`."""
        self._start, self._sent = self._now(), self._world.bytes_sent
        self._core_wait = _core_wait()
        activity.lap = self._lap

    def stop(self) -> tuple[list[float], list[float]]:
        """Return the last step's row, and a row for the time since."""
        activity.lap, last = None, self.last
        self.end_step()
        activity.gradient_ready = None
        return last, self.last

    def gradients_ready(self) -> list[float]:
        """Return how far backward had come when each 16th of the gradients' bytes was complete."""
        return np.median(self._ready, 0).round(3).tolist() if self._ready else []

    def _lap(self, timer: Timer) -> None:
        self._laps.append((timer, self._now()))

    def _note_gradient(self, size: int) -> None:
        self._arrivals.append((len(self._laps), self._now(), size))

    def count_microbatch(self, reading: float, decoding: float) -> None:
        self._row[Column.MICROBATCHES] += 1
        self._row[Column.READING] += reading
        self._row[Column.DECODING] += decoding

    def end_step(self) -> None:
        row, start = self._row, self._start
        for timer, end in self._laps:
            if self._on_gpu:
                end.synchronize()
                self._spare.append(start)
            row[_COLUMNS[timer]] += self._seconds(start, end)
            start = end
        self._time_gradients()
        row[Column.BYTES], self._sent = self._world.bytes_sent - self._sent, self._world.bytes_sent
        if (now := time.monotonic()) >= self._next_gauges:
            self._gauges, self._next_gauges = self._read_gauges(), now + _GAUGE_SECONDS
            before, self._core_wait = self._core_wait, _core_wait()
            row[Column.CORE_WAIT] = self._core_wait - before
        row[Column.MEMORY :] = self._gauges
        self.last, self._row, self._start, self._laps = row, [0.0] * len(Column), start, []

    def _time_gradients(self) -> None:
        arrivals, self._arrivals, self._steps = self._arrivals, [], self._steps + 1
        activity.gradient_ready = self._note_gradient if self._steps in _SAMPLED_STEPS else None
        if not arrivals or not 0 < (lap := arrivals[-1][0]) < len(self._laps):
            return
        # Only the last backward pass can hide the exchange.
        start, end = self._laps[lap - 1][1], self._laps[lap][1]
        rows = [(self._seconds(start, time), size) for n, time, size in arrivals if n == lap]
        seconds, sizes = np.transpose(rows)
        shares = np.arange(1, _SHARES + 1) / _SHARES
        if whole := self._seconds(start, end):
            self._ready.append(seconds[sizes.cumsum().searchsorted(shares * sizes.sum())] / whole)

    def _seconds(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000 if self._on_gpu else end - start

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _read_gauges(self) -> list[float]:
        """Return the most memory used so far, and the share of the time that the GPU was busy."""
        if not self._on_gpu:
            return [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, math.nan]
        use = math.nan
        with contextlib.suppress(Exception):  # NVML is absent in some containers, and under MIG
            use = torch.cuda.utilization(self._device) / 100
        return [torch.cuda.max_memory_allocated(self._device), use]


def _core_wait() -> float:
    """Return the seconds for which this thread has been ready to run, but had no core."""
    with contextlib.suppress(OSError):  # some kernels keep no such count
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
