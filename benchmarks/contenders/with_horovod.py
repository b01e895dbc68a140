"""A stock Horovod script, as its documentation teaches."""

import horovod.torch as hvd
import torch

from benchmarks.contenders.job import Job
from hvdtrain.data.transfer import to_device


def seconds_a_step(overrides: list[str], name: str) -> float:
    hvd.init()
    job = Job(overrides)
    # DistributedOptimizer refuses channels-last gradients.
    model = job.model.to(memory_format=torch.contiguous_format)
    # Horovod remembers a name's shape, and several models share this process.
    named = [(f"{overrides[0]}.{key}", p) for key, p in model.named_parameters()]
    optimizer = hvd.DistributedOptimizer(job.optimizer(), named_parameters=named)
    hvd.broadcast_parameters(named, root_rank=0)
    for batch in job.loader:
        optimizer.zero_grad()
        loss = model(to_device(batch, job.device))
        loss.backward()
        optimizer.synchronize()
        job.clip()
        with optimizer.skip_synchronize():
            optimizer.step()
        job.end_step(loss, optimizer)
    return job.seconds_a_step()
