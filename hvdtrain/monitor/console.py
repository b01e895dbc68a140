"""The screen and its copy, train.log. The package logs on every rank; only rank 0 listens."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hvdtrain.activity import activity
from hvdtrain.files import append_whole

_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
_PLAIN_LINE_SECONDS, _FLUSH_SECONDS = 10, 2

log = logging.getLogger(__name__)


class Console(logging.Handler):
    """Prints messages, and keeps them until there is a file to copy them to.

    A thread does the copying, so that a stalled disk holds up neither training nor a report.
    """

    def __init__(self, bar: bool, to_stderr: bool = False) -> None:
        super().__init__()
        self.wants_bar, self._to_stderr = bar, to_stderr
        self._path: Path | None = None
        self._unsaved: list[str] = []
        self._copier: threading.Thread | None = None
        self._guard = threading.Lock()

    def copy_to(self, path: Path | None) -> None:
        self.flush()
        with self._guard:
            if self._path:  # these were the last run's
                self._unsaved = []
            self._path = path

    def flush(self) -> None:
        if copier := self._copier:
            copier.join(_FLUSH_SECONDS)

    def emit(self, record: logging.LogRecord) -> None:
        text = _PREFIXES.get(record.levelno, "") + record.getMessage()
        stream = sys.stderr if self._to_stderr or record.levelno >= logging.WARNING else sys.stdout
        # One write, or other output may come in between. A closed pipe must not end the run.
        if getattr(record, "on_screen", True):
            has_bar = self.wants_bar and not activity.in_debugger
            bar = tqdm.external_write_mode() if has_bar else contextlib.nullcontext()
            with contextlib.suppress(OSError), bar:
                stream.write(f"{text}\n")
                stream.flush()
        with self._guard:
            self._unsaved.append(f"{text}\n")
            if self._path and not self._copier:
                copier = threading.Thread(target=self._copy, args=(self._path,), daemon=True)
                copier.start()
                self._copier = copier

    def _copy(self, path: Path) -> None:
        while True:
            lines, written = list(self._unsaved), 0
            # On a full disk the lines wait for the next try.
            with contextlib.suppress(OSError):
                with path.open("ab", buffering=0) as file:
                    append_whole(file, "".join(lines).encode(errors="backslashreplace"))
                written = len(lines)
            with self._guard:
                del self._unsaved[:written]
                if not (written and self._unsaved):
                    self._copier = None
                    return


@contextlib.contextmanager
def showing(console: Console | None) -> Iterator[None]:
    """Send the package's messages to `console`, or nowhere."""
    logger, handler = logging.getLogger("hvdtrain"), console or logging.NullHandler()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.flush()


class ProgressDisplay:
    """A bar on a terminal, and plain lines elsewhere; both with the time left."""

    def __init__(
        self,
        bar: bool,
        first_step: int,
        describe_rate: Callable[[float], str],
        phases: Sequence[str] = (),
    ) -> None:
        # Each loss's latest value, since a phase may sit a step out.
        self._losses = dict.fromkeys([f"{name}/loss" for name in phases] or ["loss"])
        self._shows_lr = not phases
        self._describe_rate, self._size, self._rate = describe_rate, 0.0, ""
        # With miniters=1, tqdm's own thread never redraws the bar, as it would over a debugger.
        self._bar = tqdm(initial=first_step, unit="step", leave=False, miniters=1) if bar else None
        self._mark = (time.monotonic(), first_step)
        self._next_line = 0.0
        self.steps_per_second = 0.0

    def update(self, line: dict[str, Any], total: int, size: float) -> None:
        now, step, self._size = time.monotonic(), line["step"], self._size + size
        self._losses = {name: line.get(name, last) for name, last in self._losses.items()}
        if self._bar is not None:
            self._bar.total = total
            self._bar.set_postfix_str(format_scores(self._losses) + self._rate, refresh=False)
            self._bar.update(step - self._bar.n)
        if now < self._next_line and step != total:
            return
        text = f"step {step:,}/{total:,}  epoch {line['epoch'] + 1}  {format_scores(self._losses)}"
        text += f"  lr {line['lr']:.3g}" if self._shows_lr else ""
        if self._next_line:
            self.steps_per_second = (step - self._mark[1]) / (now - self._mark[0])
            left = tqdm.format_interval(max(0, total - step) / self.steps_per_second)
            self._rate = self._describe_rate(self._size / (now - self._mark[0]))
            text += f"  {self.steps_per_second:.3g} steps/s{self._rate}  ETA {left}"
        log.info(text, extra={"on_screen": self._bar is None})
        # The first lines come sooner, to show the speed early.
        gap = _PLAIN_LINE_SECONDS if self._next_line else 2
        self._mark, self._next_line, self._size = (now, step), now + gap, 0.0

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def format_scores(scores: dict[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in scores.items()
        if isinstance(value, int | float | str)
    )
