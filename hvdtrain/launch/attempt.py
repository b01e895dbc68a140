"""Run the launcher once: pass its output on, and turn signals into a clean stop."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Any, TextIO

import psutil

_TAG = re.compile(rb"^\[(\d+,)?0\]<std(out|err)>: ?")
_ANY_TAG = re.compile(rb"^\[[\d,]+\]<stderr>: ?")
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


def untagged(output: str) -> str:
    """Remove the launcher's rank tags, which may also stand inside a long line."""
    return re.sub(r"\[[\d,]+\]<std(out|err)>: ?", "", output)


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)


class Attempts:
    """`asked` lists the signals received. `error` is the last attempt's report, if it gave one."""

    def __init__(self) -> None:
        self.asked: list[int] = []
        self.error: list[bytes] = []
        self._child: subprocess.Popen[bytes] | None = None
        for number in _STOPS:
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._on_signal)

    def run(self, command: list[str], env: dict[str, str]) -> int:
        self.error = []
        # A session of its own, so that Ctrl-C reaches this process and not mpirun.
        pipes: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        child = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, start_new_session=True, **pipes
        )
        self._child = child
        relays = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in ((child.stdout, sys.stdout), (child.stderr, sys.stderr))
        ]
        for relay in relays:
            relay.start()
        try:
            status = child.wait()
        finally:
            self._child = None
            end_session(child.pid)
        for relay in relays:
            relay.join(2)
        return status if status in (0, 2) else 1

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end and not self.asked:
            time.sleep(0.1)

    def _relay(self, source: IO[bytes], target: TextIO) -> None:
        for line in source:
            bare = _ANY_TAG.sub(b"", line)
            if bare.startswith(b"Error: "):
                self.error = [bare]
            elif self.error and bare != line:
                self.error.append(bare)
            with contextlib.suppress(OSError):
                os.write(target.fileno(), _TAG.sub(b"", line))

    def _on_signal(self, number: int, _frame: object) -> None:
        again = number != signal.SIGUSR1 and bool(set(self.asked) - {signal.SIGUSR1})
        self.asked.append(number)
        if not self._child:
            return
        if again:
            say("Stopping at once. The run resumes from its last checkpoint.")
            self._child.terminate()
            timer = threading.Timer(5, self._child.kill)
            timer.daemon = True
            timer.start()
        else:
            say("Finishing this step and saving. Signal again to stop at once.")
            self._child.send_signal(signal.SIGUSR1)


def end_session(session: int) -> None:
    """Kill what the launcher left on this host, such as its ssh to a host that is gone."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGKILL)
