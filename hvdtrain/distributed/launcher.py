"""What started this process, as its environment tells."""

import os
from dataclasses import dataclass

# The kind of launcher, with its variables for the rank and the world size. First match wins.
_VARIABLES = (
    ("gloo", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_GLOO_RENDEZVOUS_ADDR"),
    ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("mpi", "PMI_RANK", "PMI_SIZE", "PMI_SIZE"),
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("mpi", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class Launcher:
    """`kind` is mpi, gloo, torchrun or none."""

    kind: str = "none"
    rank: int = 0
    size: int = 1


def detect() -> Launcher:
    for kind, rank, size, sign in _VARIABLES:
        if all(name in os.environ for name in (rank, size, sign)):
            if rank == "SLURM_PROCID" and os.environ[size] == "1":
                break  # a shell from `srun --pty`
            return Launcher(kind, int(os.environ[rank]), int(os.environ[size]))
    return Launcher()
