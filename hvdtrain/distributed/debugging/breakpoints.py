"""Which rank stops at a breakpoint, and how the commands reach it.

`breakpoint()` calls `pdb.set_trace`, unless PYTHONBREAKPOINT or an IDE has chosen otherwise, so
that is the function to replace. Rank 0 reads the commands, and passes them on over the watchdog's
connection, which only the job's ranks can use.
"""

import contextlib
import logging
import os
import pdb
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from hvdtrain.activity import activity
from hvdtrain.distributed.debugging.keyboard import (
    Keyboard,
    commands_descriptor,
    shows_unfinished_lines,
)
from hvdtrain.distributed.debugging.prompt import (
    Debugger,
    TypedLines,
    is_at_a_prompt,
    is_stopped_by_ide,
    talking,
)
from hvdtrain.distributed.launcher import detect
from hvdtrain.distributed.watchdog.heartbeat import Heartbeat
from hvdtrain.distributed.watchdog.watchers import Watchdog
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.rank_label import unlabelled

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # heard in the quiet runs of `hvdtrain check` too

# How long the chosen rank has to reach a breakpoint that another has passed.
_SAME_TIME_SECONDS = 2.0

_active: "Breakpoints | None" = None
_passed_early: set[str] = set()


def set_trace(*, header: str | None = None, **options: Any) -> None:
    """Stands in for `pdb.set_trace`. A user's module may keep it beyond the job's end."""
    frame, launcher = sys._getframe(1), detect()
    debugger: pdb.Pdb | None
    if _active:
        debugger = _active.reach(frame)
    elif launcher.kind == "none" and (os.isatty(0) or _is_notebook()):
        debugger = pdb.Pdb()
    else:
        # Nobody may be there to answer, and other ranks would take this one for lost.
        if launcher.rank == 0 and (line := _line(frame)) not in _passed_early:
            _passed_early.add(line)
            print(
                f"Warning: The breakpoint at {line} is skipped, because no job is running yet. "
                "To stop while a module is imported, run in one process, from a terminal.",
                file=sys.stderr,
                flush=True,
            )
        return
    if debugger:
        if header:
            debugger.message(header)
        debugger.set_trace(frame)  # last, since pdb stops in whatever is called next


@contextlib.contextmanager
def intercepted() -> Iterator[None]:
    """Import users' modules in this block, or their `from pdb import set_trace` is pdb's own."""
    commands_descriptor()
    before = pdb.set_trace
    if before.__module__ == "pdb":  # pytest and Jupyter have their own, which know their input
        pdb.set_trace = set_trace
    try:
        yield
    finally:
        pdb.set_trace = before


class Breakpoints:
    """One job's. Every rank has one, and rank 0's also speaks for the job and reads its input."""

    def __init__(self, world: World, watchdog: Watchdog, quiet_stdout: bool) -> None:
        self._world, self._watchdog, self._quiet_stdout = world, watchdog, quiet_stdout
        self._keyboard, self._chosen = Keyboard(), 0
        self._hook, self._stdin = sys.breakpointhook, sys.stdin
        self._typed = TypedLines(self._read_line)
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._is_abandoned = self._is_asking = self._has_stopped = False
        self._reached: set[str] = set()
        # On rank 0: where the chosen rank has stopped, and the first rank to pass each breakpoint.
        self._stopped_at: set[str] = set()
        self._passed: dict[str, int] = {}
        self._mention_once = threading.Lock()
        watchdog.on_debugger_message, watchdog.is_held = self._hear, self.is_held

    def __enter__(self) -> "Breakpoints":
        global _active
        _active = self
        return self

    def __exit__(self, *_: object) -> None:
        global _active
        _active, sys.breakpointhook, sys.stdin = None, self._hook, self._stdin
        for line in list(self._passed):
            self._mention_passed(line)

    def choose(self, rank: int) -> None:
        """Make `rank` the one that stops. All ranks must call this. A lone process always stops."""
        size = self._world.size
        with self._world.fail_together():
            if rank >= size > 1:
                raise UsageError(
                    f"cluster.debug_rank is {rank}, but this job's ranks are 0 to {size - 1}. "
                    "Choose one of those."
                )
        self._chosen = rank if size > 1 else 0
        sys.breakpointhook, sys.stdin = self._hook, self._stdin
        if self._has_other_debugger() and self._world.rank != self._chosen:
            sys.breakpointhook = lambda *_, **__: self.reach(sys._getframe(1))
        elif self._has_other_debugger() and detect().kind != "none":
            sys.stdin = self._typed
        elif self._world.rank == self._chosen and (self._chosen or commands_descriptor()):
            # This rank's own input is empty, and `pdb.post_mortem` or `Pdb()` would read that.
            sys.stdin = TypedLines(lambda: self._read_line() if is_at_a_prompt() else "")

    def is_held(self) -> bool:
        """Is this process stopped in a debugger, ours or any other, that someone can answer?"""
        if activity.in_debugger or is_stopped_by_ide():
            return True
        is_attended = self._keyboard.is_terminal or self._has_other_debugger() or _is_notebook()
        return is_attended and is_at_a_prompt()

    def reach(self, frame: FrameType) -> Debugger | None:
        """Note a breakpoint. Returns a debugger if this rank is to stop there."""
        stops = self._world.rank == self._chosen
        if (line := _line(frame)) not in self._reached:
            self._reached.add(line)
            self._watchdog.tell_debugger(0, {"stopped" if stops else "passed": line})
        if not stops or self._is_abandoned:
            return None
        return Debugger(self._holding, lambda: self._is_abandoned)

    def _has_other_debugger(self) -> bool:
        named = os.environ.get("PYTHONBREAKPOINT", "") not in ("", "0", "pdb.set_trace")
        return named or self._hook is not sys.__breakpointhook__

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        # At a terminal of its own, Python's input has history and line editing.
        is_direct = self._keyboard.is_terminal and detect().kind == "none"
        screen = unlabelled(sys.stderr if self._quiet_stdout else sys.stdout)
        sys.stdout.flush()
        self._hold(True)
        try:
            if is_direct and sys.stderr.isatty():
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)  # the progress bar
            with talking(sys.stdin if is_direct else self._typed, screen):
                if not self._has_stopped:
                    self._has_stopped = True
                    print(self._greeting(), flush=True)
                yield
        finally:
            self._hold(False)

    def _hold(self, is_held: bool) -> None:
        activity.in_debugger = is_held
        activity.progress_count += 1
        self._watchdog.announce()

    def _greeting(self) -> str:
        place = Heartbeat(activity.step, activity.phase).place
        if self._world.size == 1:
            return f"Stopped at a breakpoint {place}. The watchdog waits."
        return (
            f"Stopped at a breakpoint on {self._world.name(self._world.rank)}, {place}. The other "
            "ranks skip breakpoints and wait; to stop on one of them, set cluster.debug_rank."
        )

    def _read_line(self) -> str:
        """Return the next command, or "" for the end of input."""
        if self._is_abandoned:
            return ""
        if not shows_unfinished_lines():
            print(flush=True)
        if self._world.rank:
            if not self._is_asking:  # it still is after a Ctrl-C
                self._is_asking = True
                self._watchdog.tell_debugger(0, {"wants_line": True})
            answer, self._is_asking = self._answers.get(), False
        else:
            answer = self._answer()
        self._is_abandoned = answer["abandoned"]
        return answer["line"]

    def _answer(self) -> dict[str, Any]:
        try:
            return {"line": self._keyboard.read_line(), "abandoned": False}
        except EOFError as reason:
            if not self._keyboard.is_terminal:
                log.warning(
                    f"The job has reached a breakpoint, but has no terminal, and {reason}. It "
                    "goes on, and skips all breakpoints. To stop there, start it from a terminal."
                )
            return {"line": "", "abandoned": not self._keyboard.is_terminal}

    def _hear(self, rank: int, message: dict[str, Any]) -> None:
        """Called in the watchdog's thread, which must not wait."""
        if "line" in message:
            self._answers.put(message)
        elif "stopped" in message:
            self._stopped_at.add(message["stopped"])
        elif "wants_line" in message:
            _later(0, lambda: self._watchdog.tell_debugger(rank, self._answer()))
        elif (line := message["passed"]) not in self._passed:
            self._passed[line] = rank
            self._mention_later(line)

    def _mention_later(self, line: str) -> None:
        def unless_at_a_prompt() -> None:
            if _active is self:
                (self._mention_later if self._watchdog.job_held else self._mention_passed)(line)

        _later(_SAME_TIME_SECONDS, unless_at_a_prompt)

    def _mention_passed(self, line: str) -> None:
        # Where the chosen rank has stopped too, its greeting has named the key.
        if line not in self._stopped_at and self._mention_once.acquire(blocking=False):
            rank = self._passed[line]
            log.warning(
                f"Rank {rank} skipped the breakpoint at {line}, because only rank {self._chosen} "
                f"stops at breakpoints. To stop on rank {rank}, set cluster.debug_rank={rank}."
            )


def _later(seconds: float, action: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_notebook() -> bool:
    return "ipykernel" in sys.modules
