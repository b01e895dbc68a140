"""Run the launcher once: pass its output on, and turn signals into a clean stop."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO, Any, TextIO

import psutil

from hvdtrain.distributed.debugging import keyboard
from hvdtrain.launch import failure_notice
from hvdtrain.launch.failure_notice import FailureNotice
from hvdtrain.rank_label import LABEL

# A horovodrun that an earlier release built writes [1,0]<stdout>: or, with Gloo, [0]<stdout>:
_TAG = re.compile(r"\[(?:\d+,)?(?P<rank>\d+)\]<std(?:out|err)>: ?")
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_PROMPT_ENDS = (") ", "> ", "... ")


def untagged(output: str) -> str:
    """Remove the launcher's rank tags, which may also stand inside a long line."""
    return _TAG.sub("", output)


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)


class Attempts:
    """`asked` lists the signals received. `failure` is the last attempt's, if it sent one."""

    def __init__(self) -> None:
        self.asked: list[int] = []
        self.failure: FailureNotice | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._wants_input = threading.Event()
        threading.Thread(target=self._pass_input_on, daemon=True).start()
        for number in _STOPS:
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._on_signal)

    def run(self, command: list[str], env: dict[str, str]) -> int:
        self.failure, env = None, {**env, failure_notice.WANTED: "1"}
        env[keyboard.LAUNCH_TERMINAL] = str(int(os.isatty(0)))
        # A session of its own, so that Ctrl-C reaches this process and not mpirun.
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        child = subprocess.Popen(command, env=env, bufsize=0, start_new_session=True, **pipes)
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
        for raw in _lines(source):
            # Open MPI sends a NUL with an abort's message, and grep would call the log binary.
            line = raw.replace(b"\0", b"").decode(errors="surrogateescape")
            if line.endswith(keyboard.REQUEST):
                self._wants_input.set()
                if not untagged(line := line.removesuffix(keyboard.REQUEST)):
                    continue
            tag = _TAG.match(line)
            text, notice = failure_notice.split_off(untagged(line))
            if notice:
                self.failure, line = notice, text and f"{tag[0] if tag else ''}{text}\n"
            if tag and line:
                line = line.removeprefix(tag[0])
                if tag["rank"] != "0" and not LABEL.match(line):
                    line = f"[rank {tag['rank']}] {line}"
            with contextlib.suppress(OSError):
                os.write(target.fileno(), line.encode(errors="surrogateescape"))

    def _pass_input_on(self) -> None:
        """Read only for a debugger: a job in the background would be suspended for reading."""
        while self._wants_input.wait():
            self._wants_input.clear()
            data = b""
            with contextlib.suppress(OSError):
                data = os.read(0, 4096) if sys.__stdin__ else b""
            if (child := self._child) and child.stdin:
                with contextlib.suppress(OSError, ValueError):
                    child.stdin.write(data) if data else child.stdin.close()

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


def _lines(source: IO[bytes]) -> Iterator[bytes]:
    """Yield whole lines, and an unfinished one that ends like a prompt."""
    pending = b""
    while data := source.read(65536):
        *lines, pending = (pending + data).split(b"\n")
        yield from (line + b"\n" for line in lines)
        if untagged(pending.decode(errors="replace")).endswith(_PROMPT_ENDS):
            yield pending
            pending = b""
    if pending:
        yield pending


def end_session(session: int) -> None:
    """Kill what the launcher left on this host, such as its ssh to a host that is gone."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGKILL)
