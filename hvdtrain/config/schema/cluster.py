"""`cluster` and `launch`: the hosts and devices, and restarts on them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.config.schema.keys import Section, key
from hvdtrain.text import suggestion

SLURM_CPUS_PER_GPU = 8
# About 30 years, in seconds. The system's timers overflow not far above.
_NEVER = 10**9


@dataclass
class SlurmConfig(Section):
    nodes: int = key(1, "Nodes to ask Slurm for", ge=1)
    ranks_per_node: int = key(
        1, "Ranks on each node. Each gets a GPU, unless `cluster.device` is cpu", ge=1
    )
    cpus_per_rank: int | None = key(
        None, f"Cores to ask for, per rank. Default: {SLURM_CPUS_PER_GPU} with a GPU", ge=1
    )
    memory_gb_per_rank: float | None = key(
        None, "Host memory to ask for, per rank. Default: the site's", gt=0
    )
    minutes: int | None = key(None, "The time limit of one allocation, in minutes", ge=1)
    warn_seconds: int = key(300, "Save and requeue this many seconds before the time limit", ge=1)
    partition: str | None = key(None, "The partition to ask for")
    options: list[str] = key([], "Further sbatch options, such as --account=lab")


@dataclass
class ClusterConfig(Section):
    hosts: Any = key(
        None,
        "Each host with its number of ranks, as in [server2:8,server3:8]. Default: as launched",
    )
    gpus: Any = key(None, "Which visible GPUs to use: a list, or a list for each host name")
    ranks_per_gpu: int = key(
        1, "How many ranks may share one GPU; above 1 is only for testing", ge=1
    )
    device: str = key(
        "auto",
        "What to train on; auto takes GPUs if there are any",
        choices=("auto", "cuda", "cpu"),
    )
    threads: int | None = key(None, "CPU threads per rank. Default: its share of the cores", ge=1)
    interface: str | None = key(None, "The network interface. Default: horovodrun's choice")
    ssh_port: int | None = key(None, "The hosts' ssh port", ge=1, le=65535)
    env: dict[str, Any] = key({}, "Environment variables for every rank")
    scheduler: str = key(
        "none", "The scheduler that `hvdtrain launch` submits to", choices=("none", "slurm")
    )
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    hang_timeout: float = key(
        300.0, "End the job if a rank makes no progress for this many seconds", ge=2, le=_NEVER
    )
    long_work_timeout: float = key(
        21600.0,
        "The limit in place of `hang_timeout` while building the model, preparing data, computing "
        "scores or saving",
        ge=2,
        le=_NEVER,
    )
    start_timeout: float = key(600.0, "Seconds to wait for all ranks to start", ge=2, le=_NEVER)
    debug_rank: int = key(0, "The rank that stops at `breakpoint()`; the others skip it", ge=0)

    def slots(self) -> dict[str, int]:
        """Return `hosts` as slots by host name. It may be a list, a mapping, or text as for -H."""
        hosts = self.hosts or []
        if isinstance(hosts, dict):
            hosts = [f"{name}:{count}" for name, count in hosts.items()]
        items = hosts if isinstance(hosts, list) else str(hosts).split(",")
        # A name never starts with a dash, so ssh cannot take it for an option.
        found = [re.fullmatch(r"(\w[\w.-]*):([1-9]\d*)", str(item).strip()) for item in items]
        slots = {match[1]: int(match[2]) for match in found if match}
        if len(slots) != len(items):
            raise ValueError(
                "must name each host once, with its number of ranks: [server2:8,server3:8]"
            )
        return slots

    def variables(self) -> dict[str, str]:
        """Return the environment variables that the cluster's settings ask for."""
        names = ("OMPI_MCA_btl_tcp_if_include", "NCCL_SOCKET_IFNAME") if self.interface else ()
        given = {name: str(value) for name, value in self.env.items() if value is not None}
        return {**dict.fromkeys(names, str(self.interface)), **given}

    def conflicts(self) -> Iterator[str]:
        gpus, slots = self.gpus, {}
        try:
            slots = self.slots()
        except ValueError as error:
            yield f"cluster.hosts is {self.hosts!r}, but {error}."
        for host in map(str, gpus) if slots and isinstance(gpus, dict) else ():
            if host not in slots:
                hint = suggestion(host, slots)
                yield f"cluster.gpus names {host}, which is not in cluster.hosts.{hint}"
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
                yield (
                    f"cluster.env has {name!r}, which is not a variable's name. "
                    "Use letters, digits and _."
                )
        lists = list(gpus.values()) if isinstance(gpus, dict) else [] if gpus is None else [gpus]
        if not all(map(_is_gpu_list, lists)):
            yield (
                f"cluster.gpus is {gpus!r}, but must list different GPU numbers, "
                "as in [0,1] or {server2:[0,1],server3:[2,3]}."
            )


@dataclass
class LaunchConfig(Section):
    max_restarts: int = key(5, "The most times that `hvdtrain launch` restarts a failed job", ge=0)
    backoff: float = key(10.0, "Seconds before the first restart; doubles, up to 600", ge=0)
    min_hosts: int = key(1, "The fewest hosts that a restart may use", ge=1)


def _is_gpu_list(indices: Any) -> bool:
    return (
        isinstance(indices, list)
        and all(type(index) is int and index >= 0 for index in indices)
        and 0 < len(indices) == len(set(indices))
    )
