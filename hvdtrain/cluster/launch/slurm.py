"""Submit a job to Slurm, and start its ranks inside the allocation."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from hvdtrain.cluster.launch.command import program
from hvdtrain.config.schema import Cluster
from hvdtrain.errors import UsageError

INSIDE = "--in-allocation"


def batch_script(cluster: Cluster, folder: Path, arguments: list[str]) -> str:
    slurm = cluster.slurm
    if slurm.minutes and slurm.warn_seconds >= slurm.minutes * 60:
        raise UsageError(
            f"cluster.slurm.warn_seconds={slurm.warn_seconds} leaves no time to train in "
            f"cluster.slurm.minutes={slurm.minutes}. Lower the first, or raise the second."
        )
    settings = {
        "job-name": "hvdtrain",
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.ranks_per_node,
        "gpus-per-node": None if cluster.device == "cpu" else slurm.ranks_per_node,
        "cpus-per-task": slurm.cpus_per_rank,
        "time": slurm.minutes,
        "partition": slurm.partition,
        "output": f"{str(folder).replace('%', '%%')}/slurm-%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{slurm.warn_seconds}",
    }
    options = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    options += ["--requeue", *slurm.options]
    if broken := [option for option in options if not option.isprintable()]:
        raise UsageError(f"The sbatch option {broken[0]!r} must be one plain line. Change it.")
    command = [sys.executable, "-m", "hvdtrain", "launch", INSIDE, *arguments]
    lines = ["#!/bin/sh", *(f"#SBATCH {_directive(option)}" for option in options)]
    lines += [f"cd {shlex.quote(os.getcwd())} || exit 2", f"exec {shlex.join(command)}"]
    return "\n".join(lines) + "\n"


def submit(script: str, folder: Path) -> str:
    """Save the script in the run folder and submit it. Returns the job's number."""
    if not shutil.which("sbatch"):
        raise UsageError("There is no sbatch here. Launch from a Slurm login node.")
    file = folder / "job.sbatch"
    file.write_text(script)
    done = subprocess.run(["sbatch", "--parsable", file], capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"Slurm refused {file}: {done.stderr.strip()}\nChange cluster.slurm.")
    return done.stdout.strip().split(";")[0]


def mpirun(cluster: Cluster, arguments: list[str]) -> list[str]:
    """Return the command for the allocation. mpirun starts ranks through Slurm, not ssh."""
    ranks = cluster.slurm.nodes * cluster.slurm.ranks_per_node
    layout = ["--map-by", f"ppr:{cluster.slurm.ranks_per_node}:node", "--bind-to", "none"]
    start = [program("mpirun"), "--allow-run-as-root", "-np", str(ranks), *layout]
    return [*start, sys.executable, "-m", "hvdtrain", *arguments]


def requeue() -> int:
    return subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])


def _directive(option: str) -> str:
    # sbatch reads these lines itself: it knows double quotes and backslashes, and expands nothing.
    name, equals, value = option.partition("=")
    if shlex.quote(value) == value or not equals:
        return option
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'{name}="{escaped}"'
