"""Accelerate, as its quick tour teaches. The loader is this rank's already."""

from accelerate import Accelerator

from benchmarks.contenders.job import Job
from hvdtrain.data.transfer import to_device


def seconds_a_step(overrides: list[str], name: str) -> float:
    job = Job(overrides)
    accelerator = Accelerator(cpu=job.device.type == "cpu")
    model, optimizer = accelerator.prepare(job.model, job.optimizer())
    assert type(model).__name__ == "DistributedDataParallel"
    for batch in job.loader:
        optimizer.zero_grad()
        loss = model(to_device(batch, job.device))
        accelerator.backward(loss)
        job.clip()
        optimizer.step()
        job.end_step(loss)
    return job.seconds_a_step()
