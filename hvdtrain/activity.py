"""What this rank is doing now. `with phase(...)` tells both the watchdog and the clock."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

Timer = Literal[
    "data", "forward", "backward", "exchange", "optimizer", "evaluation", "saving", "other"
]
PLANNING = "planning the epoch"


@dataclass
class Activity:
    """The main thread writes this, and the watchdog's thread reads it."""

    step: int = 0
    phase: str = "start-up"
    # Such a phase may take hours, and has cluster.long_work_timeout in place of the hang timeout.
    long_running: bool = True
    # Rises with any progress; and before each change of state, whose time then starts afresh.
    progress_count: int = 0
    # The rank is waiting for others; and meanwhile its own GPU has not finished.
    waiting: bool = False
    gpu_busy: bool = False
    # Someone has asked this rank or another to stop. The watchdog spreads it.
    stop_requested: bool = False
    # The rank is at the prompt of our debugger.
    in_debugger: bool = False
    # For a failure's report: these name the examples in hand, and this step's that went to the
    # GPU, which may fail on them later.
    examples: str = ""
    examples_in_flight: list[str] = field(default_factory=list)
    # Where the time goes now. `lap` is the clock's, and is called when a timer's turn ends.
    timer: Timer = "other"
    lap: Callable[[Timer], None] | None = None
    # The clock's too, in the steps that it samples. It is told the bytes of each complete gradient.
    gradient_ready: Callable[[int], None] | None = None

    def reset(self) -> None:
        vars(self).update(vars(Activity(progress_count=self.progress_count + 1)))

    def switch(self, name: str, timer: Timer, long_running: bool) -> None:
        if self.lap and timer != self.timer:
            self.lap(self.timer)
        self.progress_count += 1
        self.phase, self.timer, self.long_running = name, timer, long_running

    @contextlib.contextmanager
    def waiting_for_others(self) -> Iterator[None]:
        self.progress_count += 1
        before, self.waiting = self.waiting, True
        try:
            yield
        finally:
            self.progress_count += 1
            self.waiting, self.gpu_busy = before, False


activity = Activity()


class phase:  # a class, since a generator would cost three times as much in every step
    """Name a block for failure reports, and give its time to `timer`, or to the enclosing one.

    After an error the phase stays, for the report.
    """

    def __init__(self, name: str, timer: Timer | None = None, long_running: bool = False) -> None:
        self._inside = name, timer or activity.timer, long_running
        self._outside = activity.phase, activity.timer, activity.long_running

    def __enter__(self) -> None:
        activity.switch(*self._inside)

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            activity.switch(*self._outside)
