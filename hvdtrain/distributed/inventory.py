"""What one rank can see of its machine: cores and GPUs."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.distributed import network


@dataclass(frozen=True)
class Gpu:
    """The driver knows of other jobs' `processes`, and torch whether it has `bf16` and TF32."""

    uuid: str
    name: str
    processes: int = 0
    bf16: bool = True


@dataclass(frozen=True)
class Inventory:
    """`visible` is what torch can use, in its order; `present` is what the driver has.

    Containers on one machine differ in `host` and share `machine`.
    """

    host: str
    machine: str
    cores: frozenset[int]
    quota: float | None = None
    visible: tuple[Gpu, ...] = ()
    present: tuple[Gpu, ...] = ()
    mask: str | None = None
    torch_has_cuda: bool = True
    cpu_bf16: bool = True
    infiniband: tuple[str, ...] = ()
    locked_memory: int | None = None


def number_gpus_as_nvidia_smi() -> None:
    """Call this before anything asks CUDA for its GPUs."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def take_inventory(look_at_cuda: bool = True) -> Inventory:
    import torch

    number_gpus_as_nvidia_smi()
    visible = []
    if look_at_cuda and torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            properties = torch.cuda.get_device_properties(index)
            visible.append(
                Gpu(f"GPU-{properties.uuid}", properties.name, bf16=properties.major >= 8)
            )
    return Inventory(
        host=socket.gethostname(),
        machine=machine_id(),
        cores=frozenset(os.sched_getaffinity(0)),
        quota=_cpu_quota(),
        visible=tuple(visible),
        present=_driver_gpus(),
        mask=os.environ.get("CUDA_VISIBLE_DEVICES"),
        torch_has_cuda=torch.version.cuda is not None,
        cpu_bf16=torch.backends.mkldnn.is_available() and cpu_has_bf16(),
        infiniband=network.active_infiniband(),
        locked_memory=network.locked_memory(),
    )


def machine_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


@contextlib.contextmanager
def nvml() -> Iterator[Any]:
    """Give NVIDIA's management library, or None with no driver. Its errors end the block."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        with contextlib.suppress(pynvml.NVMLError):
            yield pynvml
    finally:
        pynvml.nvmlShutdown()


@functools.cache  # asked once, before this job is on any GPU itself
def _driver_gpus() -> tuple[Gpu, ...]:
    gpus = []
    with nvml() as driver:
        for index in range(driver.nvmlDeviceGetCount() if driver else 0):
            handle = driver.nvmlDeviceGetHandleByIndex(index)
            uuid, name = driver.nvmlDeviceGetUUID(handle), driver.nvmlDeviceGetName(handle)
            others = []
            with contextlib.suppress(driver.NVMLError):
                others = driver.nvmlDeviceGetComputeRunningProcesses(handle)
            gpus.append(Gpu(uuid, name, len(others)))
    return tuple(gpus)


def cpu_has_bf16() -> bool:
    with open("/proc/cpuinfo") as facts:
        return "bf16" in facts.read(2**14)


def _cpu_quota() -> float | None:
    """Return the cores' worth of time that a container allows (cgroup v2, then v1)."""
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((root / f).read_text() for f in files).split())
            return quota / period if quota > 0 else None
    return None
