"""What this rank is doing now. The main thread writes it, and the watchdog's thread reads it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


@dataclass
class Activity:
    """`beats` rises with any progress. A `long_running` phase may honestly take hours.

    `examples` names those in hand, and is only called for a report. `on_device` does
    the same for this step's microbatches, on which a GPU may fail later. `gpu_busy` is set while
    the rank waits for a sum and its own GPU has not finished.
    """

    step: int = 0
    phase: str = "start-up"
    beats: int = 0
    long_running: bool = True
    waiting: bool = False
    examples: Callable[[], str] | None = None
    on_device: list[Callable[[], str]] = field(default_factory=list)
    gpu_busy: bool = False

    def enter(self, phase: str, long_running: bool = False) -> None:
        self.phase, self.long_running = phase, long_running
        self.beats += 1

    @contextlib.contextmanager
    def long_phase(self, phase: str) -> Iterator[None]:
        """Mark long work. After an error the phase stays, for the report."""
        before = self.phase, self.long_running
        self.enter(phase, long_running=True)
        yield
        self.enter(*before)

    @contextlib.contextmanager
    def waiting_for_others(self) -> Iterator[None]:
        before, self.waiting = self.waiting, True
        try:
            yield
        finally:
            self.waiting, self.gpu_busy = before, False
            self.beats += 1


activity = Activity()
