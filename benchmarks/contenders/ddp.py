"""torch DDP as its tutorial teaches, or with hvdtrain's one-process tuning.

The tuned one also runs with torch's PowerSGD hook, and as the ceiling, with no DDP.
`lockstep` is the ceiling with a barrier where the gradients would be summed.
"""

import torch
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contenders.job import Job
from hvdtrain.data.transfer import to_device
from hvdtrain.distributed.tuning import keep_freed_memory
from hvdtrain.garbage_collection import automatic_collection, collect_after


def seconds_a_step(overrides: list[str], name: str) -> float:
    job, tuned = Job(overrides), name != "ddp"
    on_gpu = job.device.type == "cuda"
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl" if on_gpu else "gloo")
    settings = {}
    if tuned:
        keep_freed_memory()
        torch.backends.cudnn.benchmark = not hasattr(job.loader.dataset, "sizes")
        megabytes = job.config.train.bucket_megabytes(on_gpu)
        settings = {"gradient_as_bucket_view": True, "bucket_cap_mb": megabytes}
    if name == "ddp_powersgd" and not on_gpu:
        # With several buckets, Gloo's threads start the hook's sums in any order, and ranks crash.
        settings["bucket_cap_mb"] = 1000
    sums = name not in ("ceiling", "lockstep")
    model = DistributedDataParallel(job.model, **settings) if sums else job.model
    if name == "ddp_powersgd":
        rank = job.config.sync.approximation_rank
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)  # the earliest
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = job.optimizer(fused=True) if tuned else job.optimizer()
    torch.distributed.barrier()
    with automatic_collection(not tuned):
        for step, batch in enumerate(job.loader, 1):
            optimizer.zero_grad()
            loss = model(to_device(batch, job.device))
            loss.backward()
            if name == "lockstep":
                torch.distributed.barrier()
            job.clip()
            optimizer.step()
            job.end_step(loss)
            if tuned:
                collect_after(step)
    return job.seconds_a_step()
