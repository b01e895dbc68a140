"""This host's networks and limits, as MPI and NCCL will meet them."""

import contextlib
import re
import resource
import socket
from pathlib import Path

import psutil

from hvdtrain.text import byte_size

_INFINIBAND = Path("/sys/class/infiniband")
# Every host has the same address on these, so a connection over one reaches the host itself.
_VIRTUAL_BRIDGE = re.compile(r"(docker|virbr|podman|cni|lxcbr|lxdbr).*|br-[0-9a-f]{12}")
# NCCL locks some tens of megabytes for each connection.
_ENOUGH_LOCKED = 2**30

UNLOCK = "Set `ulimit -l unlimited` for the job (limits.conf, or --ulimit memlock=-1 for Docker)."


def virtual_bridges() -> list[str]:
    return sorted(filter(_VIRTUAL_BRIDGE.fullmatch, psutil.net_if_addrs()))


def active_infiniband() -> tuple[str, ...]:
    """Return the InfiniBand or RoCE ports that are up, as in mlx5_0:1."""
    ports = []
    for state in sorted(_INFINIBAND.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            if state.read_text().split()[-1:] == ["ACTIVE"]:
                ports.append(f"{state.parents[2].name}:{state.parent.name}")
    return tuple(ports)


def raise_limits() -> None:
    """InfiniBand locks its buffers in memory, and each tensor from a loader worker is a file."""
    for kind in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(kind, (resource.getrlimit(kind)[1],) * 2)


def locked_memory() -> int | None:
    """Return the bytes that a job may lock, or None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    return None if limit == resource.RLIM_INFINITY else limit


def describe_locked(limit: int | None) -> str:
    return f"locked memory {'unlimited' if limit is None else f'up to {byte_size(limit)}'}"


def too_little_locked(limit: int | None) -> bool:
    return limit is not None and limit < _ENOUGH_LOCKED


def address_of(host: str) -> str | None:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return None


def is_local(host: str) -> bool:
    """Is `host` a name or an address of this host?"""
    mine = socket.gethostname()
    if host in (mine, mine.split(".")[0], "localhost"):
        return True
    own = {address.address for each in psutil.net_if_addrs().values() for address in each}
    return address_of(host) in own
