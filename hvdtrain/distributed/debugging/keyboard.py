"""The job's standard input, which launchers give to rank 0 alone."""

import contextlib
import functools
import os
import select
import sys

import psutil

from hvdtrain.distributed.launcher import detect

# A rank sees only a pipe, so `launch` and our horovodrun each set a variable to 1 or 0.
LAUNCH_TERMINAL, _HOROVODRUN_TERMINAL = "HVDTRAIN_LAUNCH_HAS_TERMINAL", "HOROVOD_HAS_TERMINAL"
# `launch` reads its own input only when rank 0 prints this.
REQUEST = "hvdtrain-input-wanted\n"
# Without a terminal there may be nobody to answer. Once a command has come, there is somebody.
FIRST_SECONDS, LATER_SECONDS = 60.0, 3600.0


def has_terminal() -> bool:
    """Was the job started from a terminal?"""
    if detect().kind == "none":
        return os.isatty(0)
    if told := os.environ.get(LAUNCH_TERMINAL) or os.environ.get(_HOROVODRUN_TERMINAL):
        return told == "1"
    with contextlib.suppress(OSError, psutil.Error):
        if psutil.Process(os.getppid()).name() in ("mpirun", "prterun"):
            return os.readlink(f"/proc/{os.getppid()}/fd/0").startswith(("/dev/pts/", "/dev/tty"))
    return os.isatty(0)


def shows_unfinished_lines() -> bool:
    """Other launchers than our horovodrun would keep a prompt back until its line has ended."""
    return detect().kind == "none" or _HOROVODRUN_TERMINAL in os.environ


@functools.cache
def commands_descriptor() -> int:
    """Return where commands are read.

    `launch` answers only a request, so any other reader would wait for ever. There the input is
    set aside, and users' code and the programs that it starts find an empty one.
    """
    if LAUNCH_TERMINAL not in os.environ or sys.__stdin__ is None:
        return 0
    aside = os.dup(0)
    with open(os.devnull) as empty:
        os.dup2(empty.fileno(), 0)
    return aside


class Keyboard:
    # What has been read beyond a line's end. It is kept for the process's next job.
    _pending = bytearray()

    def __init__(self) -> None:
        self.is_terminal, self._seconds = has_terminal(), FIRST_SECONDS

    def read_line(self) -> str:
        """Raises EOFError, with the reason, if no line will come."""
        while b"\n" not in self._pending:
            if not (data := self._read()) and not self._pending:
                raise EOFError("standard input is closed")
            self._pending.extend(data or b"\n")
        line, _, self._pending[:] = self._pending.partition(b"\n")
        self._seconds = LATER_SECONDS
        return line.decode(errors="replace") + "\n"

    def _read(self) -> bytes:
        if sys.__stdin__ is None:  # it was closed at the start, so 0 is now some other file
            return b""
        try:
            if LAUNCH_TERMINAL in os.environ:
                os.write(2, REQUEST.encode())
            source = commands_descriptor()
            if select.select([source], [], [], None if self.is_terminal else self._seconds)[0]:
                return os.read(source, 4096)
        except OSError:
            return b""
        raise EOFError(f"no command came on standard input for {self._seconds:g} s")
