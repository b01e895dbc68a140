"""This rank's stopwatch. Each moment goes to exactly one timer, so they add up to the whole."""

import contextlib
import math
import resource
import time
from typing import Any, get_args

import torch

from hvdtrain.activity import Timer, activity
from hvdtrain.distributed.world import World
from hvdtrain.monitor.timings import Column

_GAUGE_SECONDS = 2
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

    def start(self) -> None:
        """From now on, time each `with phase(...)`."""
        self._start, self._sent = self._now(), self._world.bytes_sent
        activity.lap = self._lap

    def stop(self) -> tuple[list[float], list[float]]:
        """Return the last step's row, and a row for the time since."""
        activity.lap, last = None, self.last
        self.end_step()
        return last, self.last

    def _lap(self, timer: Timer) -> None:
        self._laps.append((timer, self._now()))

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
            seconds = start.elapsed_time(end) / 1000 if self._on_gpu else end - start
            row[_COLUMNS[timer]] += seconds
            start = end
        row[Column.BYTES], self._sent = self._world.bytes_sent - self._sent, self._world.bytes_sent
        if (now := time.monotonic()) >= self._next_gauges:
            self._gauges, self._next_gauges = self._read_gauges(), now + _GAUGE_SECONDS
        row[Column.MEMORY :] = self._gauges
        self.last, self._row, self._start, self._laps = row, [0.0] * len(Column), start, []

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
