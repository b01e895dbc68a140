"""Notice on this rank that it is time to pause or to save."""

import math
from pathlib import Path
from time import monotonic

from hvdtrain.distributed.signals import Signals
from hvdtrain.training.triggers import PauseOrSaveRequests

# The run folder may be on a network disk, and steps may take a millisecond.
_STOP_FILE_SECONDS = 0.5


class RequestPoller:
    """`stop_file` is what `hvdtrain stop` makes. It is None except on rank 0."""

    def __init__(
        self,
        signals: Signals,
        stop_file: Path | None,
        max_minutes: float | None,
        save_every_minutes: float | None,
    ) -> None:
        self._signals, self._stop_file = signals, stop_file
        self._time_limit = 60 * (max_minutes or math.inf)
        self._save_period = 60 * (save_every_minutes or math.inf)

    def start(self) -> None:
        self._started = self._saved = self._next_look = monotonic()

    def note_saved(self) -> None:
        self._saved = monotonic()

    def poll(self) -> PauseOrSaveRequests:
        now, stop = monotonic(), False
        if self._stop_file and now >= self._next_look:
            self._next_look, stop = now + _STOP_FILE_SECONDS, self._stop_file.exists()
        return PauseOrSaveRequests(
            signal=self._signals.pause,
            stop_command=stop,
            time_limit=now - self._started >= self._time_limit,
            save=now - self._saved >= self._save_period,
        )
