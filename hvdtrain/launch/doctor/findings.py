"""Turn what the hosts said into findings. Pure logic."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from hvdtrain.config.schema import Config
from hvdtrain.distributed import network
from hvdtrain.distributed.inventory import Gpu, Inventory
from hvdtrain.distributed.placement import JobPlacement, place
from hvdtrain.distributed.preflight import differences
from hvdtrain.errors import UsageError
from hvdtrain.text import byte_size, plural

SETUP = "Run hvdtrain setup cluster=..."
# A link or device is the odd one out below this share of the best.
_SLOW_LINK, _SLOW_DEVICE = 0.33, 0.7
_SHARED_MEMORY_PER_RANK = 2**27


@dataclass(frozen=True)
class Finding:
    """`status` is ok, warning or failed."""

    host: str
    check: str
    status: str
    detail: str
    remedy: str = ""
    value: float | None = None


def verdict(host: str, check: str, detail: str, problem: Any, remedy: str) -> Finding:
    return Finding(host, check, "failed" if problem else "ok", detail, remedy if problem else "")


def of_hosts(facts: dict[str, Any], slots: dict[str, int], config: Config) -> Iterator[Finding]:
    hosts = list(facts)
    differing = differences([each["software"] for each in facts.values()])
    shared = set.intersection(*(set(each["interfaces"]) for each in facts.values()))
    wanted = {config.cluster.interface} if config.cluster.interface else shared
    for number, (host, info) in enumerate(facts.items()):
        odd = [f"{key} is {a}, not {b}" for key, (a, b, who) in differing.items() if number in who]
        versions = ", ".join(f"{n} {info['versions'][n]}" for n in ("python", "torch", "hvdtrain"))
        yield verdict(host, "versions", "; ".join(odd) or versions, odd, SETUP)

        error, gpus = info["horovod"].get("error"), info["inventory"]["visible"]
        slow = gpus and config.cluster.device != "cpu" and not info["horovod"].get("nccl")
        detail = error or f"loads, {'with' if info['horovod']['nccl'] else 'without'} NCCL"
        yield verdict(host, "horovod", detail, error or slow, SETUP + " --nccl" * bool(slow))

        missing = info["unresolved"]
        detail = f"cannot resolve {', '.join(missing)}" if missing else "resolves every host"
        yield verdict(host, "names", detail, missing, f"Add them to /etc/hosts on {host}.")

        detail = ", ".join(f"{name} {address}" for name, address in info["interfaces"].items())
        isolated = len(hosts) > 1 and not wanted & set(info["interfaces"])
        remedy = "Set cluster.interface to names that cover every host, or rename the interfaces."
        yield verdict(host, "interfaces", detail or "none", isolated, remedy)

        yield _of_infiniband(host, info["inventory"])

        free = info["shared_memory"]
        too_small = free < slots[host] * _SHARED_MEMORY_PER_RANK
        remedy = "Enlarge /dev/shm, which loaders and NCCL use; for Docker, pass --ipc=host."
        yield verdict(host, "shared memory", f"{byte_size(free)} free", too_small, remedy)

        missing = info["missing"]
        detail = f"cannot read {', '.join(missing)}" if missing else "every path is there"
        yield verdict(host, "data", detail, missing, f"Copy or mount the data on {host}.")


def _of_infiniband(host: str, inventory: dict[str, Any]) -> Finding:
    ports, limit = inventory["infiniband"], inventory["locked_memory"]
    detail = f"{', '.join(ports) or 'no port'} active; {network.describe_locked(limit)}"
    if ports and network.too_little_locked(limit):
        return Finding(host, "InfiniBand", "warning", detail, network.UNLOCK)
    return Finding(host, "InfiniBand", "ok", detail)


def of_gpus(
    facts: dict[str, Any], slots: dict[str, int], config: Config
) -> tuple[list[Finding], JobPlacement | None]:
    """Place the job's ranks as a real start would."""
    hosts = {host: _inventory(host, info["inventory"]) for host, info in facts.items()}
    findings = []
    for host, info in hosts.items():
        gpus = " and ".join(dict.fromkeys(gpu.name for gpu in info.present or info.visible))
        detail = f"{len(info.visible)} usable ({gpus})" if gpus else "none"
        findings.append(Finding(host, "GPUs", "ok", f"{detail}; {plural(len(info.cores), 'core')}"))
    try:
        placement = place([hosts[host] for host in hosts for _ in range(slots[host])], config)
    except UsageError as error:
        *problem, remedy = str(error).replace(". ", ".\n").splitlines()
        return [*findings, Finding("all", "placement", "failed", " ".join(problem), remedy)], None
    findings += [Finding("all", "placement", "warning", text) for text in placement.warnings]
    return findings, placement


def of_links(speeds: dict[tuple[str, str], float]) -> Iterator[Finding]:
    slow = [link for link, speed in speeds.items() if speed < _SLOW_LINK * max(speeds.values())]
    for (source, target), speed in speeds.items():
        detail, remedy = f"{source} -> {target}: {speed * 8 / 1e6:,.0f} Mbit/s", ""
        if (source, target) in slow:
            detail += f", {speed / max(speeds.values()):.0%} of the best"
            # A host with a slow link in and a slow link out is itself the suspect.
            both = [host for host in (source, target) if sum(host in link for link in slow) > 1]
            suspects = " and ".join(both or (source, target))
            remedy = f"Check the cable, switch port and speed (ethtool) of {suspects}."
        yield Finding(source, "link", "failed" if remedy else "ok", detail, remedy, speed)


def of_compute(rates: dict[tuple[str, str], float]) -> Iterator[Finding]:
    for (host, device), rate in rates.items():
        share = rate / max(rates.values())
        finding = Finding(host, "compute", "ok", f"{device}: {rate / 1e9:,.0f} GFLOP/s", value=rate)
        if share < _SLOW_DEVICE:
            finding = replace(
                finding,
                status="warning",
                detail=f"{finding.detail}, {share:.0%} of the best",
                remedy="Every step waits for it. Look for another job or for throttling there.",
            )
        yield finding


def _inventory(host: str, facts: dict[str, Any]) -> Inventory:
    gpus = {kind: tuple(Gpu(**gpu) for gpu in facts[kind]) for kind in ("visible", "present")}
    return Inventory(**{**facts, **gpus, "host": host, "cores": frozenset(facts["cores"])})
