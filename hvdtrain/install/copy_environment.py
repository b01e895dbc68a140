"""Copy this environment to the hosts that lack it. They need neither an index nor a compiler."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

from hvdtrain.config.schema import ClusterConfig
from hvdtrain.distributed import network, software
from hvdtrain.errors import UsageError
from hvdtrain.launch import host_checks, remote

_REPORT = (
    "import json; from hvdtrain.install.verify import verify_horovod; "
    "from hvdtrain.distributed.software import installation; "
    "verify_horovod(); print(json.dumps(installation()))"
)
# What was there is moved aside, never deleted.
_UNPACK = """
if [ -n "$(ls -A "$1" 2>/dev/null)" ]; then mv "$1" "$1.$2" && echo "$1.$2" || exit 1; fi
mkdir -p "$1" && tar -xf - -C "$1"
"""


def reachable_hosts(cluster: ClusterConfig) -> list[str]:
    hosts = [host for host in cluster.slots() if not network.is_local(host)]
    problems = host_checks.find_problems(hosts, cluster.ssh_port).values()
    if down := [problem.message for problem in problems if problem.kind == "ssh"]:
        raise UsageError("\n".join(down))
    return hosts


def any_gpu(hosts: list[str], port: int | None) -> bool:
    listings = remote.on_each(hosts, lambda host: remote.run_on(host, ["nvidia-smi", "-L"], port))
    return any(done.returncode == 0 and "GPU" in done.stdout for done in listings.values())


def copy_environment(hosts: list[str], port: int | None) -> None:
    # One at a time: hosts may share a disk with each other, and the first copy then serves all.
    for host in hosts:
        _check(host, remote.run_on(host, ["mkdir", "-p", os.getcwd()], port))
        if _environment_problem(host, port) is None:
            print(f"{host} has this environment already.", flush=True)
            continue
        for folder in _folders(host, port):
            _copy(folder, host, port)
        if problem := _environment_problem(host, port):
            raise UsageError(
                f"The environment does not work on {host}: {problem}\n"
                "Hosts need the same Linux release as this one; otherwise use the Docker image."
            )
        print(f"{host} is ready. A two-rank allreduce passed there.", flush=True)


def _environment_problem(host: str, port: int | None) -> str | None:
    done = remote.run_on(host, [sys.executable, "-c", _REPORT], port, timeout=300)
    if done.returncode:
        return "\n".join(done.stderr.strip().splitlines()[-3:]) or "it does not start"
    theirs = json.loads(done.stdout.splitlines()[-1])
    differing = [key for key, value in software.installation().items() if theirs.get(key) != value]
    return f"{differing[0]} differs" if differing else None


def _folders(host: str, port: int | None) -> list[Path]:
    """Return the environment, and its Python and this package where they lie outside it."""
    prefix, base = Path(sys.prefix), Path(sys.base_prefix)
    system = (Path("/usr"), Path("/usr/local"), Path("/"))
    if prefix in system:
        raise UsageError("The system's Python cannot be copied. Use a virtual environment.")
    folders = [prefix]
    python = os.path.realpath(sys.executable)
    if base != prefix and remote.run_on(host, ["test", "-x", python], port).returncode:
        if base in system:
            raise UsageError(f"{host} has no {python}. Install that Python there.")
        folders.append(base)
    if not software.PACKAGE.is_relative_to(prefix):
        folders += [software.PACKAGE, software.PACKAGE.parent / "conf"]
    return [folder for folder in folders if folder.is_dir() and not _shared(folder, host, port)]


def _shared(folder: Path, host: str, port: int | None) -> bool:
    marker = folder / f".hvdtrain-{secrets.token_hex(8)}"
    try:
        marker.touch()
    except OSError:
        return False
    try:
        return remote.run_on(host, ["test", "-e", str(marker)], port).returncode == 0
    finally:
        marker.unlink()


def _copy(folder: Path, host: str, port: int | None) -> None:
    print(f"Copying {folder} to {host}", flush=True)
    backup_suffix = time.strftime("before-%Y%m%d-%H%M%S")
    unpack = remote.command_on(host, ["sh", "-c", _UNPACK, "sh", str(folder), backup_suffix], port)
    # The POSIX format keeps exact times, without which Python would compile every module again.
    pack = ["tar", "--format=posix", "-cf", "-", "-C", str(folder), "."]
    with subprocess.Popen(pack, stdout=subprocess.PIPE) as packing:
        done = subprocess.run(
            unpack, stdin=packing.stdout, capture_output=True, text=True, errors="replace"
        )
    _check(host, done)
    if done.stdout.strip():
        print(f"  What was there is now {done.stdout.strip()}; delete it when you like.")


def _check(host: str, done: subprocess.CompletedProcess[str]) -> None:
    if done.returncode:
        raise UsageError(
            f"Files cannot be written on {host} ({remote.last_error_line(done)}). "
            "Use an environment and a directory that you can write on every host."
        )
