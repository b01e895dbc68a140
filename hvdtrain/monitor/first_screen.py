"""Say, before the first step, who works and on what."""

import logging
import os
import socket
import sys
import time
from typing import Any

import hvdtrain
from hvdtrain.distributed.placement import Placement
from hvdtrain.distributed.software import versions
from hvdtrain.distributed.world import World
from hvdtrain.text import plural, spans

log = logging.getLogger(__name__)


def environment(world: World, placements: list[Placement]) -> dict[str, Any]:
    return {
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": sys.orig_argv,
        "directory": os.getcwd(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "versions": versions(),
        "world_size": world.size,
        "transport": _transport(world, placements),
        "hosts": {host: world.hosts.count(host) for host in world.hosts},
        "ranks": [
            {
                "rank": rank,
                "host": placement.host,
                "device": placement.device,
                "gpu": placement.gpu and {"name": placement.gpu.name, "uuid": placement.gpu.uuid},
                "cores": placement.cores,
                "threads": placement.threads,
                "loader_workers": placement.workers,
            }
            for rank, placement in enumerate(placements)
        ],
    }


def show_cluster(world: World, placements: list[Placement]) -> None:
    hosts = list(dict.fromkeys(placement.host for placement in placements))
    link = f", Horovod over {_transport(world, placements)}" if world.transport != "none" else ""
    lines = [
        f"hvdtrain {hvdtrain.__version__}: "
        f"{plural(world.size, 'rank')} on {plural(len(hosts), 'host')}{link}"
    ]
    for host in hosts:
        here = {
            rank: placement for rank, placement in enumerate(placements) if placement.host == host
        }
        devices = " and ".join(dict.fromkeys(placement.hardware for placement in here.values()))
        if numbers := [
            placement.index for placement in here.values() if placement.index is not None
        ]:
            devices += f" (GPU {spans(set(numbers))})"
        workers = max(placement.workers for placement in here.values())
        lines.append(
            f"  {host:{max(map(len, hosts))}}  {plural(len(here), 'rank')} ({spans(here)}), "
            f"each: {devices}, {plural(workers, 'loader worker')}"
        )
    log.info("\n".join(lines))


def _transport(world: World, placements: list[Placement]) -> str:
    return "NCCL" if placements[0].gpu and world.has_nccl else world.transport
