"""`torch.cuda`, as far as a trainer and its models use it."""

import contextlib
import os
import socket
import types

import torch

from standin import c10d, cudnn, device, kernels, shim


def install(_torch):
    shim.choose_device(0)
    kernels.register()
    cudnn.register()
    c10d.install(torch.distributed)
    generator = kernels.generator
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: shim.GPUS,
        set_device=lambda which: shim.choose_device(_index(which)),
        current_device=lambda: shim.chosen,
        _exchange_device=lambda index: shim.chosen,
        _maybe_exchange_device=lambda index: shim.chosen,
        get_device_properties=properties,
        get_device_capability=lambda which=None: (9, 0),
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        empty_cache=lambda: None,
        max_memory_allocated=lambda which=None: 0,
        reset_peak_memory_stats=lambda which=None: None,
        default_generators=(generator,) * shim.GPUS,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda which=None: generator.get_state(),
        set_rng_state=lambda state, which=None: generator.set_state(state),
        cudart=lambda: types.SimpleNamespace(cudaHostRegister=_pin, cudaHostUnregister=_unpin),
        Stream=device.Stream,
        Event=device.Event,
        stream=_on_stream,
        current_stream=lambda which=None: device.streams[-1],
        synchronize=device.synchronize,
    )
    torch.accelerator.current_stream = torch.cuda.current_stream  # for a prefetch that FSDP2 drops
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: shim.resize_storage(storage, size, resize)
    torch.Tensor.record_stream = device.record_stream
    # Relabelling is not safe beside another thread, and a wait should show its source line.
    torch.autograd.set_multithreading_enabled(False)


def properties(which=None):
    uuid = f"{socket.gethostname()}-{_index(which)}"
    return types.SimpleNamespace(name="Stand-in", uuid=uuid, major=9, minor=0, total_memory=2**36)


def _pin(address, size, flags):
    if size > float(os.environ.get("STANDIN_PINNABLE_BYTES", "inf")):
        return 2  # cudaErrorMemoryAllocation
    shim.pin(address, size)
    device.registered.append(size)
    return 0


def _unpin(address):
    shim.unpin(address)
    device.registered.append(0)
    return 0


def _index(which):
    return torch.cuda._utils._get_device_index(which, optional=True)


@contextlib.contextmanager
def _on_stream(stream):
    device.streams.append(stream)
    try:
        yield
    finally:
        device.streams.pop()
