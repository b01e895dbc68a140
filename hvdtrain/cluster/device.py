"""Put this process in its seat."""

import os
from dataclasses import replace

import torch

from hvdtrain.cluster import tuning
from hvdtrain.cluster.inventory import take_inventory
from hvdtrain.cluster.nccl_log import nccl_choices
from hvdtrain.cluster.placement import Placement, Seat, place
from hvdtrain.cluster.preflight import own_name
from hvdtrain.cluster.world import World
from hvdtrain.config.schema import Config
from hvdtrain.errors import UsageError


def take_seats(world: World, config: Config) -> Placement:
    """Agree on every rank's device, and check that this rank's works."""
    with world.together():
        mine = take_inventory(look_at_cuda=config.cluster.device != "cpu")
    ranks = world.gather(replace(mine, host=own_name(config.cluster, mine.host)))
    with world.together():
        placement = place(ranks, config)
        seat = placement.seats[world.rank]
        torch.set_num_threads(seat.threads)
        if seat.gpu:
            _start_gpu(seat, config.train.exact)
        else:
            tuning.keep_freed_memory()
        if seat.gpu and world.size > 1 and not world.has_nccl:
            raise UsageError(
                "Horovod was built without NCCL, so gradients would crawl through host memory. "
                "Run: hvdtrain setup --nccl"
            )
    if world.size > 1:
        placement.links = _first_sum(world, seat)
    return placement


def _first_sum(world: World, seat: Seat) -> list[str]:
    """Prove an allreduce on the training device. Returns what NCCL chose on each host."""
    ones = torch.ones(1024, device=seat.device)
    with nccl_choices(bool(seat.gpu)) as choices:
        world.wait(world.start_sum(ones, "preflight"))
        right = bool((ones == world.size).all())
    with world.together():
        if not right:
            raise UsageError(
                f"An allreduce on {seat.device} gave a wrong sum. Run hvdtrain doctor."
            )
    by_host: dict[str, dict[str, None]] = {}
    for host, theirs in zip(world.hosts, world.gather(choices), strict=True):
        by_host.setdefault(host, {}).update(dict.fromkeys(theirs))
    return [f"NCCL on {host}: {', '.join(found)}" for host, found in by_host.items() if found]


def _start_gpu(seat: Seat, exact: bool) -> None:
    assert seat.gpu
    if exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if exact != torch.are_deterministic_algorithms_enabled():
        # An operation with no deterministic kernel then raises an error that names it.
        torch.use_deterministic_algorithms(exact)
    torch.cuda.set_device(seat.device)
    try:
        ones = torch.ones(64, 64, device=seat.device)
        result = (ones @ ones).sum().item()
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(seat.device)
        too_old = (major, minor) < (7, 5) and "kernel image" in str(error)
        remedy = (
            "Install PyTorch's CUDA 12.6 build, which supports it, then run hvdtrain setup."
            if too_old
            else "Check nvidia-smi, or leave it out with cluster.gpus."
        )
        raise UsageError(
            f"GPU {seat.index} ({seat.gpu.name}) cannot run a kernel of torch {torch.__version__}: "
            f"{str(error).splitlines()[0]}. {remedy}"
        ) from error
    if result != 64**3:
        raise UsageError(f"GPU {seat.index} computes wrongly. Leave it out with cluster.gpus.")
