"""Runs on each host, and answers the doctor's questions: one JSON line in, one out."""

import contextlib
import glob
import json
import os
import shutil
import socket
import sys
import threading
import time
from dataclasses import asdict
from typing import Any

import psutil

from hvdtrain.distributed import network, software
from hvdtrain.distributed.inventory import take_inventory
from hvdtrain.launch.doctor.connection import ANSWER

_SECONDS = 0.6


def facts(hosts: list[str], paths: list[str], variables: dict[str, str]) -> dict[str, Any]:
    os.environ.update(variables)
    inventory = take_inventory()
    horovod: dict[str, Any]
    try:
        from hvdtrain.distributed.horovod_world import has_nccl

        horovod = {"nccl": has_nccl()}
    except Exception as error:
        horovod = {"error": repr(error.__cause__ or error)}  # The doctor adds the remedy.
    up = psutil.net_if_stats()
    return {
        "software": software.installation(),
        "versions": software.versions(),
        "horovod": horovod,
        "inventory": {**asdict(inventory), "cores": sorted(inventory.cores)},
        "interfaces": {
            name: address.address
            for name, addresses in psutil.net_if_addrs().items()
            for address in addresses
            if address.family == socket.AF_INET and name != "lo" and name in up and up[name].isup
        },
        "shared_memory": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0,
        "unresolved": [host for host in hosts if not network.address_of(host)],
        "missing": [path for path in paths if not _is_there(os.path.expanduser(path))],
    }


def _is_there(path: str) -> bool:
    # A brace range or a glob is there if its folder is.
    pattern = path.partition("{")[0] + "*" * ("{" in path)
    return os.access(path, os.R_OK) or bool(glob.glob(pattern) and pattern != glob.escape(pattern))


def listen() -> int:
    """Open a port that discards one stream and answers with its speed."""
    server = socket.create_server(("", 0))
    server.settimeout(30)

    def sink() -> None:
        with contextlib.suppress(OSError), server, server.accept()[0] as connection:
            space, total = bytearray(2**20), 0
            connection.recv_into(space)
            started = time.perf_counter()
            while count := connection.recv_into(space):
                total += count
            connection.sendall(str(total / (time.perf_counter() - started)).encode())

    threading.Thread(target=sink, daemon=True).start()
    return server.getsockname()[1]


def send(address: str, port: int) -> float:
    """Return the bytes a second that reach another agent."""
    with socket.create_connection((address, port), timeout=10) as connection:
        block, end = bytes(2**18), time.perf_counter() + _SECONDS
        while time.perf_counter() < end:
            connection.sendall(block)
        connection.shutdown(socket.SHUT_WR)
        return float(connection.recv(64))


def compute(device: str) -> float:
    """Return the best rate of a few fp32 matrix products, in operations a second."""
    import torch

    torch.set_num_threads(1)
    side = 512 if device == "cpu" else 4096
    matrix, best, end = torch.rand(side, side, device=device), float("inf"), None
    while end is None or time.perf_counter() < end:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best, end = min(best, time.perf_counter() - started), end or time.perf_counter() + 0.3
    return 2 * side**3 / best


def main() -> None:
    calls: dict[str, Any] = {call.__name__: call for call in (facts, listen, send, compute)}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"value": calls[name](*arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(ANSWER + json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
