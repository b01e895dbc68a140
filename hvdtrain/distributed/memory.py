"""How much memory a rank can have."""

import contextlib
import math
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from hvdtrain.distributed import tuning
from hvdtrain.distributed.placement import Placement
from hvdtrain.distributed.world import World

# For cgroups of version 2 and 1: the mount, the limit's file, and what cannot be reclaimed.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def room_on_device(world: World, placements: list[Placement]) -> float:
    """Return the bytes that this rank has for a model. All ranks must call this."""
    if gpu := (mine := placements[world.rank]).gpu:
        sharing = sum(bool(each.gpu and each.gpu.uuid == gpu.uuid) for each in placements)
        return torch.cuda.get_device_properties(mine.device).total_memory / sharing
    tuning.trim_heap()  # of what this process's last run has freed
    return room_on_host(world) + psutil.swap_memory().free


def room_on_host(world: World) -> float:
    """Return this rank's share of what is free, within its cgroups' limits and its ulimits.

    All ranks must call this.
    """
    host, free = world.hosts[world.rank], free_memory()
    neighbours = [names for at, names in world.allgather((host, set(free))) if at == host]
    limits = [size / sum(name in names for names in neighbours) for name, size in free.items()]
    used = psutil.Process().memory_info()
    for kind, size in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        limit = resource.getrlimit(kind)[0]
        limits.append(math.inf if limit == resource.RLIM_INFINITY else limit - size)
    return max(0, min(limits))


def free_memory() -> dict[str, int]:
    """Return the bytes that are free on the host, under "", and in each of its cgroups."""
    return {"": psutil.virtual_memory().available, **dict(_cgroups())}


def _cgroups() -> Iterator[tuple[str, int]]:
    """Yield each cgroup above this process that has a limit, with what is left of it."""
    lines = []
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _CGROUPS:
            continue
        mount, limit, held = _CGROUPS[controller]
        for inner in (Path(path), *Path(path).parents):
            folder = Path(mount, inner.relative_to("/"))
            with contextlib.suppress(OSError, ValueError):  # "max", or not mounted here
                (used,) = re.findall(rf"(?m)^{held} (\d+)", (folder / "memory.stat").read_text())
                yield str(folder), int((folder / limit).read_text()) - int(used)
