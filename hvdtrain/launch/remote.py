"""Run commands on the cluster's hosts, over ssh or directly."""

import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hvdtrain.config.urls import is_url
from hvdtrain.distributed.network import is_local
from hvdtrain.errors import UsageError

T = TypeVar("T")

CONNECT_SECONDS = 10


def command_on(host: str, words: Sequence[str], port: int | None = None) -> list[str]:
    """Return a command that runs `words`, unchanged, on `host`."""
    if is_local(host):
        return list(words)
    # New host keys are accepted, as horovodrun does; a changed one is not.
    options = [
        "BatchMode=yes",
        f"ConnectTimeout={CONNECT_SECONDS}",
        "ServerAliveInterval=5",
        "StrictHostKeyChecking=accept-new",
        "LogLevel=ERROR",
    ]
    ssh = ["ssh", *(f"-o{option}" for option in options), *([f"-p{port}"] if port else [])]
    return [*ssh, "--", host, shlex.join(words)]


def run_on(
    host: str, words: Sequence[str], port: int | None = None, timeout: float = 60, stdin: str = ""
) -> subprocess.CompletedProcess[str]:
    """Run a command and capture its output. Status 255 means that the host was not reached."""
    command = command_on(host, words, port)
    try:
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 255, "", f"no answer in {timeout:g} s")
    except OSError as error:
        return subprocess.CompletedProcess(command, 127 if is_local(host) else 255, "", str(error))


def last_error_line(done: subprocess.CompletedProcess[str]) -> str:
    return (done.stderr.strip().splitlines() or ["no reason given"])[-1]


def on_each(hosts: Iterable[str], function: Callable[[str], T]) -> dict[str, T]:
    """Call `function` for all hosts at once."""
    hosts = list(hosts)
    with ThreadPoolExecutor(max(1, min(len(hosts), 32))) as pool:
        return dict(zip(hosts, pool.map(function, hosts), strict=True))


def split_place(place: str) -> tuple[str | None, str]:
    """Split HOST:PATH. The host is None for a plain path, or for this host."""
    match = re.fullmatch(r"(\w[\w.@-]*):(.+)", place, re.DOTALL)
    if not match or is_url(place) or os.path.exists(place):
        return None, place
    return None if is_local(match[1]) else match[1], match[2]


def local_path(place: str) -> str:
    """Take HOST:PATH as a job prints it, for a command that needs the files on this host."""
    host, path = split_place(place)
    if host:
        source = f"{host}:{path.rstrip('/')}"
        raise UsageError(
            f"{place} is on another host. Run this command there, or copy the folder here and "
            f"name the copy: {shlex.join(['rsync', '-a', source, 'runs/'])}"
        )
    return path
