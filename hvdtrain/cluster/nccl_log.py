"""Find out which network and transports NCCL chose. It tells only its debug log."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from typing import IO

# NCCL goes on writing there for as long as the process lives.
_kept: list[IO[str]] = []


@contextlib.contextmanager
def nccl_choices(on_gpu: bool) -> Iterator[list[str]]:
    """Fill a list with NCCL's choices for a first collective, which must run in the block."""
    found: list[str] = []
    # Then the user reads the log, or an earlier run in this process did.
    taken = os.environ.get("NCCL_DEBUG", "WARN").upper() not in ("WARN", "VERSION")
    if not on_gpu or taken or "NCCL_DEBUG_FILE" in os.environ:
        yield found
        return
    with tempfile.NamedTemporaryFile(prefix="hvdtrain-nccl-") as log:
        _kept.append(open(log.name, errors="replace"))  # noqa: SIM115
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=log.name)
        yield found
        found.extend(read_choices(_kept[-1].read()))


def nccl_warnings() -> list[str]:
    """Return NCCL's last warnings, which say what its errors do not."""
    lines = (line.strip() for log in _kept for line in log if "NCCL WARN" in line)
    return list(dict.fromkeys(lines))[-5:]


def read_choices(log: str) -> list[str]:
    """Return phrases such as 'Socket on eth0' and 'P2P'."""
    choices = []
    for network in dict.fromkeys(re.findall(r"Using network (\S+)", log)):
        family = "IB" if network.startswith("IB") else re.escape(network)
        lines = re.findall(rf"NET/{family} : Using ([^;\n]*)", log)
        devices = dict.fromkeys(re.findall(r"\[\d+\]([\w.-]+):", " ".join(lines)))
        choices.append(f"{network} on {', '.join(devices)}" if devices else network)
    return choices + sorted(set(re.findall(r" via (P2P|SHM|NET/\w+)", log)))
