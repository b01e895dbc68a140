"""Notice native code that holds the GIL, which stops the watchdog's thread too."""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys

_DUMP = signal.SIGRTMIN + 3
# A process, since a timer in this one would run on while it is suspended, and fire as it wakes.
_GUARD = """
import os, select, sys, time
rank, dump, last_words = os.getppid(), int(sys.argv[1]), sys.argv[2]
limit, silence = 1e18, 0
while True:
    if select.select([0], [], [], 0.5)[0]:
        if not (words := os.read(0, 65536).split()):
            break
        limit, silence = float(words[-1]), 0
        continue
    with open(f"/proc/{rank}/stat", "rb") as status:
        suspended = status.read().rpartition(b")")[2].split()[0] in b"Tt"
    if (silence := 0 if suspended else silence + 0.5) > limit:
        os.kill(rank, dump)
        limit = 1e18
        if last_words:
            time.sleep(0.5)
            print(last_words, file=sys.stderr, flush=True)
            os.kill(rank, 9)
"""
_LAST_WORDS = (
    "Error: Rank 0 is stuck in native code that holds the GIL; its stack is above. If it is "
    "only slow, raise cluster.hang_timeout."
)


class GilGuard:
    """Prints this process's stacks when `feed` is overdue; and if it is `alone`, ends it."""

    def __init__(self, alone: bool) -> None:
        faulthandler.register(_DUMP, file=2)
        command = [sys.executable, "-ISc", _GUARD, str(_DUMP), _LAST_WORDS * alone]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        assert self._process.stdin
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)

    def feed(self, seconds: float) -> None:
        """Promise the next call within that time."""
        with contextlib.suppress(OSError):
            os.write(self._pipe.fileno(), f"{seconds}\n".encode())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        faulthandler.unregister(_DUMP)
