"""Read NCCL's debug log, the only place where it tells its choices and the cause of its errors."""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

_MOST_WARNINGS = 5


class _Log:
    """NCCL goes on writing there for as long as the process lives."""

    def __init__(self, file: IO[str], echo: bool) -> None:
        self._file, self._echo, self._lock = file, echo, threading.Lock()
        self.warnings: dict[str, None] = {}
        self.choices: list[str] = []

    def read(self) -> None:
        with self._lock:  # the watchdog's thread reads too
            for line in self._file:
                if "NCCL WARN" in line:
                    self.warnings[line.strip()[:400]] = None
                    if self._echo:
                        sys.stderr.write(line)
                elif " Using " in line or " via " in line:
                    self.choices.append(line)


_logs: list[_Log] = []


@contextlib.contextmanager
def nccl_choices(on_gpu: bool) -> Iterator[list[str]]:
    """Fill a list with NCCL's choices for the first collectives, which must run in the block."""
    found: list[str] = []
    level = os.environ.get("NCCL_DEBUG", "VERSION").upper()
    # Then the user reads the log, or an earlier run in this process did.
    if not on_gpu or level not in ("WARN", "VERSION") or "NCCL_DEBUG_FILE" in os.environ:
        yield found
        return
    with tempfile.NamedTemporaryFile(prefix="hvdtrain-nccl-") as file:
        log = _Log(open(file.name, errors="replace"), echo=level == "WARN")  # noqa: SIM115
        _logs.append(log)
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=file.name)
        yield found
        log.read()
        found.extend(read_choices("".join(log.choices)))


def nccl_warnings() -> list[str]:
    """Return NCCL's last warnings, which say what its errors do not."""
    for log in _logs:
        log.read()
    return [line for log in _logs for line in list(log.warnings)][-_MOST_WARNINGS:]


def read_choices(log: str) -> list[str]:
    """Return phrases such as 'Socket on eth0' and 'P2P'."""
    choices = []
    for network in dict.fromkeys(re.findall(r"Using network (\S+)", log)):
        family = "IB" if network.startswith("IB") else re.escape(network)
        lines = re.findall(rf"NET/{family} : Using ([^;\n]*)", log)
        devices = dict.fromkeys(re.findall(r"\[\d+\]([\w.-]+):", " ".join(lines)))
        choices.append(f"{network} on {', '.join(devices)}" if devices else network)
    return choices + sorted(set(re.findall(r" via (P2P|SHM|NET/\w+)", log)))
