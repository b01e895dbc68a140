"""Put this process in its seat."""

import os
from dataclasses import replace

import torch

from hvdtrain.config.schema import Config, Train
from hvdtrain.distributed import compilers, tuning
from hvdtrain.distributed.first_sums import first_sums
from hvdtrain.distributed.inventory import take_inventory
from hvdtrain.distributed.placement import Placement, Seat, place
from hvdtrain.distributed.preflight import own_name
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError

# torch's settings, for the process's next run.
_before_tf32: list[tuple[bool, bool]] = []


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
            _choose_kernels(config.train)
            _start_gpu(seat)
        else:
            tuning.keep_freed_memory()
        if seat.gpu and world.size > 1 and not world.has_nccl:
            raise UsageError(
                "Horovod was built without NCCL, so gradients would crawl through host memory. "
                "Run: hvdtrain setup --nccl"
            )
    if world.size > 1:
        if placement.shares_gpus:
            # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host.
            os.environ["NCCL_HOSTID"] = f"{seat.host}-rank-{world.rank}"
            if len(set(world.hosts)) == 1:  # or it would go out over InfiniBand and back
                os.environ.setdefault("NCCL_NET", "Socket")
        first_sums(world, placement, ranks, config)
        if seat.gpu:
            torch.cuda.empty_cache()
    return placement


def _choose_kernels(train: Train) -> None:
    if train.exact:
        tuning.allow_exact_products()
    if train.exact != torch.are_deterministic_algorithms_enabled():
        # An operation with no deterministic kernel then raises an error that names it.
        torch.use_deterministic_algorithms(train.exact)
    # An exact run must not depend on which hosts have a compiler.
    if train.exact or compilers.missing_tool(on_gpu=True):
        compilers.use_prebuilt_kernels()
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if _before_tf32:
        matmul.allow_tf32, cudnn.allow_tf32 = _before_tf32.pop()
    if train.precision == "tf32":
        _before_tf32.append((matmul.allow_tf32, cudnn.allow_tf32))
        matmul.allow_tf32 = cudnn.allow_tf32 = True


def _start_gpu(seat: Seat) -> None:
    assert seat.gpu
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
