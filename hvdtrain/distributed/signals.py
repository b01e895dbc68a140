"""SIGUSR1, SIGTERM and SIGINT ask the job to save and pause; a second of the last two ends it."""

import atexit
import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hvdtrain.activity import activity

_ENDING = (signal.SIGTERM, signal.SIGINT)


@dataclass
class Signals:
    pause: bool = False
    terminated: bool = False
    # Ctrl-C belongs to a debugger while that holds this process.
    is_held: Callable[[], bool] = lambda: False


_early: list[int] = []


def catch_early() -> None:
    """Keep a SIGUSR1 that comes while libraries load, which would otherwise kill the process."""
    signal.signal(signal.SIGUSR1, lambda number, _: _early.append(number))
    # So would one while they unload, since Python drops its handlers before that.
    atexit.register(signal.signal, signal.SIGUSR1, signal.SIG_IGN)


@contextlib.contextmanager
def listening() -> Iterator[Signals]:
    """Note signals in a thread: Python's handlers do not run while a collective waits."""
    seen = Signals(pause=bool(_early))
    if threading.current_thread() is not threading.main_thread():
        yield seen
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier_pipe = signal.set_wakeup_fd(writer.fileno())
    earlier = {n: signal.signal(n, lambda *_: None) for n in (signal.SIGUSR1, *_ENDING)}
    threading.Thread(target=_note, args=(reader, seen), daemon=True).start()
    # Open MPI sends it to the rank's whole process group. Blocked here, it goes to that thread,
    # and the processes that this one starts, such as torch.compile's, inherit the block.
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    try:
        yield seen
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
        signal.set_wakeup_fd(earlier_pipe)
        for number, handler in earlier.items():
            signal.signal(number, handler)
        writer.close()


def _note(reader: socket.socket, seen: Signals) -> None:
    with reader:
        while data := reader.recv(1):
            if data[0] == signal.SIGINT and seen.is_held():
                continue
            if data[0] in _ENDING:
                # Before the first step there is nothing to save.
                if seen.terminated or not activity.step:
                    os._exit(128 + data[0])
                seen.terminated = True
            if data[0] in (signal.SIGUSR1, *_ENDING):
                seen.pause = activity.stop_requested = True
