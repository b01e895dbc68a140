"""pdb, as a rank runs it; and how to tell that some other debugger has stopped this process."""

import contextlib
import io
import pdb
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TextIO


class DebuggerQuit(SystemExit):
    """Not an Exception, which the engine might take for an unreadable example or a finding."""


class TypedLines(io.TextIOBase):
    """Takes the place of `sys.stdin`, which is where debuggers and `input` read."""

    encoding = "utf-8"

    def __init__(self, read_line: Callable[[], str]) -> None:
        self._read_line = read_line

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._read_line()

    def read(self, size: int | None = -1, /) -> str:
        return "".join(iter(self._read_line, ""))

    def fileno(self) -> int:
        return 0


class Debugger(pdb.Pdb):
    """Each stay at the prompt is a `with holding()`. `is_abandoned`: no command can come."""

    def __init__(
        self,
        holding: Callable[[], contextlib.AbstractContextManager[None]],
        is_abandoned: Callable[[], bool],
    ) -> None:
        # nosigint: after `continue`, Ctrl-C must save and pause the job again.
        super().__init__(nosigint=True)
        self._holding, self._is_abandoned = holding, is_abandoned

    def interaction(self, *arguments: Any) -> None:
        with self._holding():
            self.stdin, self.stdout = sys.stdin, sys.stdout
            super().interaction(*arguments)

    def do_quit(self, arg: str) -> bool:
        self.set_quit()
        raise DebuggerQuit(2)

    do_q = do_exit = do_quit

    def do_EOF(self, arg: str) -> bool | None:
        self.message("")
        if not self._is_abandoned():
            return self.do_quit(arg)
        for breakpoints in list(self.breaks):
            self.clear_all_file_breaks(breakpoints)
        return self.do_continue(arg)


@contextlib.contextmanager
def talking(stdin: Any, stdout: TextIO) -> Iterator[None]:
    """Use these streams in the block, and let Ctrl-C cancel a command, as it does in plain pdb."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGINT, handler)
        stack.callback(setattr, sys, "stdin", sys.stdin)
        stack.enter_context(contextlib.redirect_stdout(stdout))
        stack.callback(stdout.flush)
        sys.stdin = stdin
        yield


def is_at_a_prompt() -> bool:
    """Is a thread in pdb, ipdb, pudb or another debugger that is built on bdb?"""
    return any(
        frame.f_code.co_name == "interaction" and "bdb" in frame.f_globals for frame in _frames()
    )


def is_stopped_by_ide() -> bool:
    """Has pydevd, the debugger within debugpy and PyCharm, suspended a thread?"""
    return "pydevd" in sys.modules and any(f.f_code.co_name == "do_wait_suspend" for f in _frames())


def _frames() -> Iterator[FrameType]:
    for top in sys._current_frames().values():
        yield from (frame for frame, _ in traceback.walk_stack(top))
