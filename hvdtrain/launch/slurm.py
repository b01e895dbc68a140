"""Submit a job to Slurm, and start its ranks inside the allocation."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hvdtrain.config.schema import SLURM_CPUS_PER_GPU, ClusterConfig
from hvdtrain.errors import UsageError
from hvdtrain.launch import remote
from hvdtrain.launch.command import environment, program

INSIDE = "--in-allocation"
_CORE_OPTIONS = ("-c", "--cpus-per-", "--exclusive")


def batch_script(cluster: ClusterConfig, folder: Path, arguments: list[str]) -> str:
    slurm = cluster.slurm
    if slurm.minutes and slurm.warn_seconds >= slurm.minutes * 60:
        raise UsageError(
            f"cluster.slurm.warn_seconds={slurm.warn_seconds} leaves no time to train in "
            f"cluster.slurm.minutes={slurm.minutes}. Lower warn_seconds, or raise minutes."
        )
    settings = {
        "job-name": "hvdtrain",
        "time": slurm.minutes,
        "output": f"{str(folder).replace('%', '%%')}/slurm-%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{slurm.warn_seconds}",
    }
    options = [*_options(settings), "--requeue", *resource_options(cluster)]
    if broken := [option for option in options if not option.isprintable()]:
        raise UsageError(f"The sbatch option {broken[0]!r} must be one plain line. Change it.")
    command = [sys.executable, "-m", "hvdtrain", "launch", INSIDE, *arguments]
    lines = ["#!/bin/sh", *(f"#SBATCH {_directive(option)}" for option in options)]
    lines += [f"cd {shlex.quote(os.getcwd())} || exit 2", f"exec {shlex.join(command)}"]
    return "\n".join(lines) + "\n"


def resource_options(cluster: ClusterConfig) -> list[str]:
    """Return what sbatch or salloc must ask for. The user's own options come last, and win."""
    slurm, on_gpus = cluster.slurm, cluster.device != "cpu"
    own_cores = any(option.startswith(_CORE_OPTIONS) for option in slurm.options)
    cores = SLURM_CPUS_PER_GPU // cluster.ranks_per_gpu if on_gpus and not own_cores else None
    megabytes = math.ceil((slurm.memory_gb_per_rank or 0) * slurm.ranks_per_node * 1024)
    settings = {
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.ranks_per_node,
        "gpus-per-node": on_gpus and math.ceil(slurm.ranks_per_node / cluster.ranks_per_gpu),
        "cpus-per-task": slurm.cpus_per_rank or cores,
        "mem": megabytes and f"{megabytes}M",
        "partition": slurm.partition,
    }
    return [*_options(settings), *slurm.options]


def _options(settings: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items() if value]


def check_build(cluster: ClusterConfig) -> None:
    """Refuse now what the job would refuse after its wait in the queue."""
    if cluster.device == "cpu":
        return
    import torch

    from hvdtrain.distributed.horovod_world import has_nccl

    if not (torch.version.cuda or torch.cuda.is_available()):
        raise UsageError(
            f"The job asks Slurm for GPUs, but torch {torch.__version__} is a CPU build. Install a "
            "CUDA build and run hvdtrain setup cluster=slurm, or set cluster.device=cpu."
        )
    if not has_nccl() and cluster.slurm.nodes * cluster.slurm.ranks_per_node > 1:
        raise UsageError(
            "The job asks Slurm for GPUs, but Horovod was built without NCCL. "
            "Run: hvdtrain setup --nccl"
        )


def submit(script: str, folder: Path) -> str:
    """Save the script in the run folder and submit it. Returns the job's number."""
    if not shutil.which("sbatch"):
        raise UsageError("There is no sbatch here. Launch from a Slurm login node.")
    file = folder / "job.sbatch"
    file.write_text(script)
    done = subprocess.run(
        ["sbatch", "--parsable", file], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise UsageError(
            f"Slurm refused {file}: {done.stderr.strip()}\nChange cluster.slurm. If no node fits, "
            f"lower cluster.slurm.cpus_per_rank, by default {SLURM_CPUS_PER_GPU} for a GPU."
        )
    return done.stdout.strip().split(";")[0]


def mpirun(cluster: ClusterConfig, arguments: list[str], ranks: int | None = None) -> list[str]:
    """Return the command for the allocation. mpirun starts ranks through Slurm, not ssh."""
    ranks = ranks or cluster.slurm.nodes * cluster.slurm.ranks_per_node
    layout = ["--map-by", f"ppr:{cluster.slurm.ranks_per_node}:node", "--bind-to", "none"]
    start = [program("mpirun"), "--allow-run-as-root", "-np", str(ranks), *layout]
    if "OMPI_MCA_pml" not in environment(cluster):
        start += ["--mca", "pml", "ob1"]  # as horovodrun does; UCX may not allow Horovod's thread
    return [*start, sys.executable, "-m", "hvdtrain", *arguments]


def is_ending() -> bool:
    """Is this allocation being preempted or cancelled?"""
    words = ["scontrol", "show", "job", os.environ["SLURM_JOB_ID"]]
    facts = remote.run_on("localhost", words, timeout=30).stdout
    return bool(re.search(r"\sJobState=(?!RUNNING)|\sPreemptTime=\d", facts))


def requeue() -> int:
    return subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])


def _directive(option: str) -> str:
    # sbatch reads these lines itself: it knows double quotes and backslashes, and expands nothing.
    name, equals, value = option.partition("=")
    if shlex.quote(value) == value or not equals:
        return option
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'{name}="{escaped}"'
