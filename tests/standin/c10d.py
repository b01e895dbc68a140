"""torch.distributed as if built with NCCL: a device tensor travels over Gloo, as a host one."""

import functools

import torch

from standin import device, rules
from standin.nccl import on_host_memory

_COLLECTIVES = ("all_gather_single", "reduce_scatter_single", "all_reduce", "gather", "scatter")
# Or the rehearsal would take this file for a task that calls collectives.
_as_torch = eval("lambda call, args, options: call(*args, **options)", {"__name__": "torch"})


def install(dist):
    dist.init_process_group = functools.partial(_init, dist.init_process_group)
    for name in _COLLECTIVES:
        setattr(dist, name, functools.partial(_run, name, getattr(dist, name)))


def _init(init, backend=None, **options):
    return init("gloo" if backend == "nccl" else backend, **options)


def _run(name, collective, *args, **options):
    def as_host(value):
        if isinstance(value, list):
            return list(map(as_host, value))
        return on_host_memory(value) if torch.is_tensor(value) else value

    tensors = list(rules.tensors_in(args))
    if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors):
        raise ValueError("Tensors must be CUDA and dense")
    if device.in_flight:
        raise device.RaceError(f"{name} starts while Horovod's communicator is at work")
    device.check_use(name, tensors)
    device.unfinished.add(device.streams[-1])
    device.streams[-1].issued += 1
    return _as_torch(collective, list(map(as_host, args)), options)
