"""Choose and start this rank's device."""

import os
from dataclasses import replace

import torch

from hvdtrain.config.schema import Config, TrainConfig
from hvdtrain.distributed import compilers, tuning
from hvdtrain.distributed.allreduce_check import check_allreduce
from hvdtrain.distributed.inventory import take_inventory
from hvdtrain.distributed.placement import JobPlacement, Placement, place
from hvdtrain.distributed.preflight import own_name
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError

# torch's settings, for the process's next run.
_before_tf32: list[tuple[bool, bool]] = []


def set_up_devices(world: World, config: Config) -> JobPlacement:
    """Agree on every rank's device, and check that this rank's works."""
    with world.fail_together():
        mine = take_inventory(look_at_cuda=config.cluster.device != "cpu")
    ranks = world.allgather(replace(mine, host=own_name(config.cluster, mine.host)))
    with world.fail_together():
        job_placement = place(ranks, config)
        placement = job_placement.ranks[world.rank]
        torch.set_num_threads(placement.threads)
        if placement.gpu:
            _choose_kernels(config.train)
            _start_gpu(placement)
        elif config.train.shard == "none" or world.size == 1:
            tuning.keep_freed_memory()
        else:
            tuning.return_freed_memory()
        if placement.gpu and world.size > 1 and not world.has_nccl:
            raise UsageError(
                "Horovod was built without NCCL, so gradients would be copied through host memory. "
                "Run: hvdtrain setup --nccl"
            )
    if world.size > 1:
        if job_placement.shares_gpus:
            # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host.
            os.environ["NCCL_HOSTID"] = f"{placement.host}-rank-{world.rank}"
            if len(set(world.hosts)) == 1:  # or it would go out over InfiniBand and back
                os.environ.setdefault("NCCL_NET", "Socket")
        check_allreduce(world, job_placement, ranks, config)
        if placement.gpu:
            torch.cuda.empty_cache()
    return job_placement


def _choose_kernels(train: TrainConfig) -> None:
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


def _start_gpu(placement: Placement) -> None:
    assert placement.gpu
    torch.cuda.set_device(placement.device)
    try:
        ones = torch.ones(64, 64, device=placement.device)
        result = (ones @ ones).sum().item()
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(placement.device)
        too_old = (major, minor) < (7, 5) and "kernel image" in str(error)
        remedy = (
            "Install PyTorch's CUDA 12.6 build, which supports it, then run hvdtrain setup."
            if too_old
            else "Check nvidia-smi, or leave it out with cluster.gpus."
        )
        raise UsageError(
            f"GPU {placement.index} ({placement.gpu.name}) cannot run a kernel of torch "
            f"{torch.__version__}: {str(error).splitlines()[0]}. {remedy}"
        ) from error
    if result != 64**3:
        raise UsageError(
            f"GPU {placement.index} gave a wrong result for a test matrix product. Leave it out "
            "with cluster.gpus."
        )
