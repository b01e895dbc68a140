"""Decide each rank's device and threads from all ranks' inventories. Pure logic."""

import math
from collections import Counter
from dataclasses import dataclass, field

from hvdtrain.config.schema import Config
from hvdtrain.distributed import network
from hvdtrain.distributed.inventory import Gpu, Inventory
from hvdtrain.errors import UsageError
from hvdtrain.text import name_ranks, plural, some, spans

MOST_WORKERS = 8
# The main thread, backward's and Horovod's keep about three busy, before any loader worker.
_CORES_FOR_A_GPU = 4


@dataclass(frozen=True)
class Placement:
    """Where one rank works. `index` is its GPU's number as that rank sees it."""

    host: str
    cores: int
    threads: int
    workers: int
    gpu: Gpu | None = None
    index: int | None = None

    @property
    def device(self) -> str:
        return f"cuda:{self.index}" if self.gpu else "cpu"

    @property
    def hardware(self) -> str:
        return self.gpu.name if self.gpu else f"CPU with {plural(self.threads, 'thread')}"


@dataclass
class JobPlacement:
    ranks: list[Placement]
    warnings: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    link_warnings: list[str] = field(default_factory=list)

    @property
    def shares_gpus(self) -> bool:
        uuids = [placement.gpu.uuid for placement in self.ranks if placement.gpu]
        return len(set(uuids)) < len(uuids)


def place(ranks: list[Inventory], config: Config) -> JobPlacement:
    """Return every rank's placement, or refuse with the override that mends it."""
    device = config.cluster.device
    wants_gpus = config.cluster.gpus is not None or any(r.visible or _hidden(r) for r in ranks)
    use_gpus = device == "cuda" or (device == "auto" and wants_gpus)
    indices = _assign_gpus(ranks, config) if use_gpus else {}
    placements = []
    for rank, mine in enumerate(ranks):
        cores, index = _share_of_cores(mine, ranks), indices.get(rank)
        workers = config.loader.workers
        if workers is None:
            workers = min(MOST_WORKERS, max(1, cores - 1)) if use_gpus else 0
        # Thread count changes gradients, so an exact run may not take it from the cluster.
        threads = config.cluster.threads or (1 if config.train.exact else max(1, cores - workers))
        gpu = None if index is None else mine.visible[index]
        placements.append(Placement(mine.host, cores, threads, workers, gpu, index))
    models = sorted({placement.gpu.name for placement in placements if placement.gpu})
    if len(models) > 1 and config.train.exact:
        raise UsageError(
            f"train.exact needs one GPU model, but the job has {' and '.join(models)}. "
            "Choose with cluster.gpus, or set train.exact=false."
        )
    job_placement = JobPlacement(placements, _idle_gpus(ranks, placements, config))
    if job_placement.shares_gpus:
        job_placement.warnings.append(
            "Ranks share a GPU (cluster.ranks_per_gpu). Use that only for testing: they take turns "
            "on it, so the job is slower than one rank alone."
        )
    job_placement.warnings += _slow_devices(ranks, placements, config) + _starved_hosts(
        ranks, placements
    )
    return job_placement


def _hidden(rank: Inventory) -> bool:
    """Is a GPU there that torch cannot use, though the user did not hide it?"""
    return bool(rank.present) and not rank.visible and rank.mask not in ("", "-1")


def _share_of_cores(mine: Inventory, ranks: list[Inventory]) -> int:
    rivals = sum(
        other.machine == mine.machine and bool(other.cores & mine.cores) for other in ranks
    )
    share = len(mine.cores) / rivals
    if mine.quota:
        share = min(share, mine.quota / sum(other.host == mine.host for other in ranks))
    return max(1, int(share))


def _chosen(rank: Inventory, config: Config) -> list[int]:
    """Return the visible GPUs that `cluster.gpus` allows this rank."""
    chosen = config.cluster.gpus
    if isinstance(chosen, dict):
        by_name = {str(host).split(".")[0]: gpus for host, gpus in chosen.items()}
        chosen = by_name.get(rank.host.split(".")[0])
    if chosen is None:
        return list(range(len(rank.visible)))
    if max(chosen) >= len(rank.visible):
        raise UsageError(
            f"cluster.gpus names GPU {max(chosen)}, but {rank.host} has "
            f"{plural(len(rank.visible), 'visible GPU')}{_mask(rank)}, numbered from 0. "
            "Change cluster.gpus."
        )
    return chosen


def _assign_gpus(ranks: list[Inventory], config: Config) -> dict[int, int]:
    blind = {rank.host: _why_no_gpu(rank) for rank in ranks if not rank.visible}
    if blind:
        lines = [f"{host} has no usable GPU: {reason}." for host, reason in blind.items()]
        raise UsageError("\n".join([*lines, "To train on CPUs, set cluster.device=cpu."]))
    choices = [_chosen(rank, config) for rank in ranks]
    # A GPU has ranks_per_gpu places, each known by the GPU and a number.
    owners: dict[tuple[str, int], tuple[int, int]] = {}

    def claim(number: int, depth: int, tried: set[tuple[str, int]]) -> bool:
        # Masks may overlap, so a rank with no free place asks another to move.
        visible = ranks[number].visible
        places = [((visible[i].uuid, n), i) for n in range(depth) for i in choices[number]]
        for place, index in sorted(places, key=lambda pair: pair[0] in owners):
            if place not in tried:
                tried.add(place)
                if place not in owners or claim(owners[place][0], depth, tried):
                    owners[place] = (number, index)
                    return True
        return False

    # No GPU gets a second rank while another could have its first.
    waiting, sharing = list(range(len(ranks))), config.cluster.ranks_per_gpu
    for depth in range(1, min(sharing, len(ranks)) + 1):
        waiting = [number for number in waiting if not claim(number, depth, set())]
    crowded = {ranks[number].host: ranks[number] for number in waiting}
    if crowded:
        hosts = [rank.host for rank in ranks]
        fit = [hosts[number] for number, _ in sorted(owners.values())]
        slots = ",".join(f"{host}:{fit.count(host)}" for host in dict.fromkeys(fit))
        gpus = {host: fit.count(host) // sharing for host in crowded}
        rule = "each needs its own" if sharing == 1 else f"cluster.ranks_per_gpu is {sharing}"
        lines = [
            f"{host} has {plural(hosts.count(host), 'rank')} but "
            f"{plural(gpus[host], 'GPU')} for them{_mask(rank)}, and {rule}."
            for host, rank in crowded.items()
        ]
        where = f" -H {slots}" if len(set(hosts)) > 1 else ""
        needed = max(2, *(math.ceil(hosts.count(host) / max(1, gpus[host])) for host in crowded))
        remedy = (
            f"Start it with horovodrun -np {len(fit)}{where}, or, only for testing, set "
            f"cluster.ranks_per_gpu={needed} or cluster.device=cpu."
        )
        raise UsageError("\n".join([*lines, remedy]))
    return dict(owners.values())


def _mask(rank: Inventory) -> str:
    return "" if rank.mask is None else f" (CUDA_VISIBLE_DEVICES={rank.mask})"


def _why_no_gpu(rank: Inventory) -> str:
    if not rank.present:
        return "the NVIDIA driver shows none. Check nvidia-smi there, and --gpus for a container"
    found = f"it has {len(rank.present)} x {rank.present[0].name}, but"
    if not rank.torch_has_cuda:
        return f"{found} torch is a CPU build. Install a CUDA build, then run hvdtrain setup"
    if rank.mask is not None:
        return f"{found} CUDA_VISIBLE_DEVICES={rank.mask} hides them. Unset it"
    return f"{found} CUDA does not start. Update the driver, or install torch for an older CUDA"


def _slow_devices(ranks: list[Inventory], placements: list[Placement], config: Config) -> list[str]:
    hosts, warnings = [rank.host for rank in ranks], []
    taken = {gpu.uuid for rank in ranks for gpu in rank.present if gpu.processes}
    if shared := [
        n for n, placement in enumerate(placements) if placement.gpu and placement.gpu.uuid in taken
    ]:
        warnings.append(
            f"Another job is on the GPU of {name_ranks(shared, hosts)}, and every step will wait "
            "for it. See nvidia-smi there, and choose others with cluster.gpus."
        )
    emulated = [
        n for n, s in enumerate(placements) if not (s.gpu.bf16 if s.gpu else ranks[n].cpu_bf16)
    ]
    if emulated and config.train.precision == "bf16":
        warnings.append(
            f"bf16 is emulated, and slow, on {name_ranks(emulated, hosts)}. "
            f"Use train.precision={'fp16' if placements[0].gpu else 'fp32'}."
        )
    plain = [
        n for n, placement in enumerate(placements) if not (placement.gpu and placement.gpu.bf16)
    ]
    if plain and config.train.precision == "tf32":
        warnings.append(
            f"tf32 needs an A100 or a later GPU, so it is plain fp32 on {name_ranks(plain, hosts)}."
        )
    return warnings


def _starved_hosts(ranks: list[Inventory], placements: list[Placement]) -> list[str]:
    hosts, warnings = [rank.host for rank in ranks], []
    if few := [
        n
        for n, placement in enumerate(placements)
        if placement.gpu and placement.cores < _CORES_FOR_A_GPU
    ]:
        warnings.append(
            f"A GPU may wait for its CPU on {name_ranks(few, hosts)}, with "
            f"{plural(placements[few[0]].cores, 'core')} a rank. Give each {_CORES_FOR_A_GPU} or "
            "more; under Slurm, with cluster.slurm.cpus_per_rank."
        )
    if not placements[0].gpu or len(set(hosts)) == 1:
        return warnings
    for host, rank in {rank.host: rank for rank in ranks}.items():
        if rank.infiniband and network.too_little_locked(rank.locked_memory):
            locked = network.describe_locked(rank.locked_memory)
            warnings.append(f"InfiniBand may fail on {host}, with {locked}. {network.UNLOCK}")
    return warnings


def _idle_gpus(ranks: list[Inventory], placements: list[Placement], config: Config) -> list[str]:
    used = {placement.gpu.uuid for placement in placements if placement.gpu}
    warnings = []
    for host, rank in {rank.host: rank for rank in ranks}.items():
        # A MIG slice has a UUID of its own, which the driver's list of whole GPUs lacks.
        sliced = {gpu.uuid for gpu in rank.visible} - {gpu.uuid for gpu in rank.present}
        gpus = rank.visible if sliced else rank.present
        if not (idle := [index for index, gpu in enumerate(gpus) if gpu.uuid not in used]):
            continue
        if config.cluster.device == "cpu":
            reason = "cluster.device=cpu"
        elif config.cluster.gpus is not None and len(_chosen(rank, config)) < len(rank.visible):
            reason = "cluster.gpus leaves them out"
        elif all(gpu.uuid in used for gpu in rank.visible):
            reason = f"CUDA does not show them{_mask(rank)}"
        else:
            reason = f"start one rank for each, as in horovodrun -np {len(rank.visible)}"
        warnings.append(
            f"{len(idle)} of {plural(len(gpus), 'GPU')} on {host} will be idle "
            f"(number {spans(idle)}): {reason}."
        )
    return warnings


def shard_places(hosts: list[str], within_host: bool) -> list[int]:
    """Return each rank's place among those that share a copy of the model."""
    if not within_host:
        return list(range(len(hosts)))
    if len(set((counts := Counter(hosts)).values())) > 1:
        raise UsageError(
            "train.shard_within=host needs the same number of ranks on every host, but the job has "
            f"{some(f'{count} on {host}' for host, count in counts.items())}. Give them equal "
            "slots, or set train.shard_within=job."
        )
    return [hosts[:rank].count(host) for rank, host in enumerate(hosts)]
