"""Horovod as if built with NCCL: a device tensor travels over MPI or Gloo, as a host one."""

import ctypes
import functools
import os
import socket

import torch

from standin import device

# Each collective on the device so far, as (name, bytes).
collectives = []
# What was never started, since the GPU had failed or stalled.
_DEAD = -1
_held = {}


def install(hvd):
    poll, synchronize = hvd.poll, hvd.synchronize

    def finish(handle):
        if handle == _DEAD:
            raise hvd.HorovodInternalError(f"cudaEventQuery failed: {device.ASSERT}")
        if (tensor := _held.pop(handle, None)) is not None:
            del device.in_flight[device.storage_of(tensor)]
        return synchronize(handle)

    hvd.nccl_built = lambda: True
    hvd.poll = lambda handle: not device.stalled if handle == _DEAD else poll(handle)
    hvd.synchronize = finish
    for name in ("allreduce_async_", "broadcast_async_"):
        setattr(hvd, name, functools.partial(_start, hvd, getattr(hvd, name)))
    for name in ("_reducescatter_async", "_allgather_async"):
        setattr(hvd.mpi_ops, name, functools.partial(_start_into, hvd, getattr(hvd.mpi_ops, name)))


def log(line):
    if file := _log_file():
        print(f"{socket.gethostname()}:{os.getpid()} [0] {line}", file=file, flush=True)


@functools.cache
def _log_file():
    """NCCL opens it once, and keeps it open."""
    name = os.environ.get("NCCL_DEBUG_FILE")
    return name and open(name, "w")


def _start(hvd, start, tensor, *args, name, **options):
    if not tensor.is_cuda:
        return start(tensor, *args, name=name, **options)
    if not tensor.is_contiguous():
        raise ValueError("Tensor is required to be contiguous.")
    if device.asserted or device.stalled:
        return _DEAD
    if device.unfinished:
        raise device.RaceError(f"{name} starts while torch's communicator may be at work")
    if not collectives:
        _connect(hvd)
    collectives.append((name, tensor.nbytes))
    device.check_use(name, [tensor])
    handle = start(on_host_memory(tensor), *args, name=name, **options)
    _held[handle], device.in_flight[device.storage_of(tensor)] = tensor, name
    return handle


def _start_into(hvd, start, tensor, output, name, *args):
    if tensor.is_cuda != output.is_cuda:
        raise ValueError("Input and output are on different devices.")
    if not tensor.is_cuda:
        return start(tensor, output, name, *args)
    device.check_use(name, [tensor])
    source = on_host_memory(tensor)
    return _start(hvd, lambda target, name: start(source, target, name, *args), output, name=name)


def on_host_memory(tensor):
    """Return a second tensor on the same memory, since a label cannot change under a thread."""
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype)
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype)


def _connect(hvd):
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    places = hvd.allgather_object((host, torch.cuda.get_device_properties().uuid), name="nccl")
    if len(set(places)) < len(places):
        log("NCCL WARN Duplicate GPU detected")
        raise hvd.HorovodInternalError("ncclCommInitRank failed: invalid usage")
    log(f"NCCL INFO NET/Socket : Using [0]{os.environ.get('NCCL_SOCKET_IFNAME', 'lo')}:")
    log("NCCL INFO Using network Socket")
    one_host = len({host for host, _ in places}) == 1
    log(f"NCCL INFO Channel 00 : 0[0] -> 1[1] via {'P2P' if one_host else 'NET/Socket/0'}")
