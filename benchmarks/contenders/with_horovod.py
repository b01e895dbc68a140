"""A stock Horovod script, as its documentation teaches."""

import horovod.torch as hvd
import torch
from mpi4py import MPI  # noqa: F401 - lets Horovod start again after a shutdown

from benchmarks.contenders.job import Job
from hvdtrain.data.transfer import to_device


def seconds_a_step(overrides: list[str], name: str) -> float:
    hvd.init()
    job = Job(overrides)
    # DistributedOptimizer refuses channels-last gradients.
    model = job.model.to(memory_format=torch.contiguous_format)
    named = list(model.named_parameters())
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
    hvd.shutdown()  # its idle thread would slow the next contender
    return job.seconds_a_step()
