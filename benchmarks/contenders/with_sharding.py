"""torch's own sharding, as its tutorials teach, and with the fused optimizer that hvdtrain has."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contenders.job import Job
from hvdtrain.data.transfer import to_device


def seconds_a_step(overrides: list[str], name: str) -> float:
    job = Job(overrides)
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl" if job.device.type == "cuda" else "gloo")
    if name == "fsdp2":
        mesh = init_device_mesh(job.device.type, (torch.distributed.get_world_size(),))
        for module in (*job.model.task.blocks, model := job.model):
            fully_shard(module, mesh=mesh)
        optimizer = job.optimizer(fused=True)
    else:
        model = DistributedDataParallel(job.model, gradient_as_bucket_view=True)
        local = job.optimizer(fused=True)
        settings = {"lr": local.defaults["lr"], **job.config.optim.arguments, "fused": True}
        optimizer = ZeroRedundancyOptimizer(model.parameters(), type(local), **settings)
    torch.distributed.barrier()
    for batch in job.loader:
        optimizer.zero_grad()
        loss = model(to_device(batch, job.device))
        loss.backward()
        optimizer.step()
        job.end_step(loss, optimizer)
    return job.seconds_a_step()
