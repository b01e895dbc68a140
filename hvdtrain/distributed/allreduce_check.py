"""Prove the allreduce on the training device, and say which links it uses."""

import os

import torch

from hvdtrain.config.schema import Config
from hvdtrain.distributed import network
from hvdtrain.distributed.inventory import Inventory
from hvdtrain.distributed.nccl_log import nccl_choices
from hvdtrain.distributed.placement import JobPlacement
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError

_SMALLEST = 2**12


def check_allreduce(
    world: World, job_placement: JobPlacement, ranks: list[Inventory], config: Config
) -> None:
    """Adds what NCCL chose on each host to `job_placement`."""
    placement, right = job_placement.ranks[world.rank], True
    with nccl_choices(bool(placement.gpu)) as choices:
        for dtype, size in _kinds(config) if placement.gpu else [(torch.float32, _SMALLEST)]:
            ones = torch.ones(size // dtype.itemsize, dtype=dtype, device=placement.device)
            world.wait(world.allreduce_async(ones, f"preflight.{dtype}.{size}"))
            right &= bool((ones == world.size).all())
    with world.fail_together():
        if not right:
            raise UsageError(
                f"An allreduce on {placement.device} gave a wrong sum. Run hvdtrain doctor."
            )
    by_host: dict[str, dict[str, None]] = {}
    for rank, theirs in zip(ranks, world.allgather(choices), strict=True):
        by_host.setdefault(rank.host, {}).update(dict.fromkeys(theirs))
    for host, rank in {rank.host: rank for rank in ranks}.items():
        if found := list(by_host[host]):
            job_placement.links.append(describe_links(rank, found))
            if len(by_host) > 1:
                job_placement.link_warnings += unused_infiniband(rank, found)


def _kinds(config: Config) -> list[tuple[torch.dtype, int]]:
    """NCCL picks an algorithm by size and type, and connects and allocates at its first use."""
    dtypes = [torch.int64] if config.train.exact else [torch.float32]
    dtypes += [torch.float16] * (config.sync.method == "fp16")
    sizes = [_SMALLEST * 4**power for power in range(8)]  # up to 64 MB
    # A bucket ends with the parameter that fills it, and so may be well over its set size.
    if (bucket := 2 * round(config.train.bucket_megabytes(on_gpu=True)) * 2**20) > sizes[-1]:
        sizes.append(bucket)
    return [(torch.float64, _SMALLEST), *((dtype, size) for dtype in dtypes for size in sizes)]


def describe_links(rank: Inventory, choices: list[str]) -> str:
    line = f"NCCL on {rank.host}: {', '.join(choices)}"
    if not rank.infiniband:
        return line
    locked = network.describe_locked(rank.locked_memory)
    return f"{line}; active RDMA ports {', '.join(rank.infiniband)}; {locked}"


def unused_infiniband(rank: Inventory, choices: list[str]) -> list[str]:
    chosen = os.environ.get("NCCL_IB_DISABLE", "0") != "0" or "NCCL_NET" in os.environ
    if chosen or not rank.infiniband or not any(each.startswith("Socket") for each in choices):
        return []
    return [
        f"Gradients leave {rank.host} over TCP, though its InfiniBand or RoCE port "
        f"{rank.infiniband[0]} is active. Install libibverbs and its providers there, give a "
        "container /dev/infiniband, and check NCCL_IB_HCA. NCCL_IB_DISABLE=1 accepts TCP."
    ]
