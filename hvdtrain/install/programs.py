"""Runs the other programs that the set-up needs."""

import contextlib
import importlib
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

import psutil

from hvdtrain.errors import JobError

Command = Sequence[str | Path]

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input")


def output_of(*command: str | Path) -> str:
    """What a quick query prints, or nothing when the program is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if done.returncode == 0 else ""


@contextlib.contextmanager
def started(
    command: Command, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator["subprocess.Popen[str]"]:
    """A process with both outputs on `stdout`, which does not outlive the block."""
    with subprocess.Popen(
        command,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                _kill_tree(process.pid)


def _kill_tree(pid: int) -> None:
    parent = psutil.Process(pid)
    for process in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def pip(*arguments: str | Path, remedy: str = "Check that pip can reach its index.") -> None:
    """Run this Python's pip, which keeps the user's own index and proxy settings."""
    with started([*PIP, *arguments]) as process:
        output, _ = process.communicate()
    if process.returncode != 0:
        raise JobError(f"`pip {' '.join(map(str, arguments))}` failed:\n{tail(output)}\n{remedy}")
    importlib.invalidate_caches()


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def tail(output: str, lines: int = 15) -> str:
    """The end of a program's output, indented for quoting in a message."""
    return "\n".join(f"    {line[:300]}" for line in output.strip().splitlines()[-lines:])
