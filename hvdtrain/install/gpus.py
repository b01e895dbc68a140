"""This host's GPUs, and whether the installed torch can drive them."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hvdtrain.distributed.inventory import nvml
from hvdtrain.install.target import Torch

# CUDA 13, and PyTorch's CUDA 12.8 builds, left older GPUs behind.
OLDEST_IN_CURRENT_BUILDS = (7, 5)
OLDEST_IN_CUDA_12_6_BUILD = (5, 0)


@dataclass(frozen=True)
class DriverGpu:
    name: str
    capability: tuple[int, int]
    driver_cuda: int  # The newest major version of CUDA that its driver runs.


def find_gpus() -> list[DriverGpu]:
    """Ask the driver, since torch sees no GPU in just the cases that need advice."""
    gpus = []
    with nvml() as driver:
        for index in range(driver.nvmlDeviceGetCount() if driver else 0):
            # A scheduler may deny this job some of the host's GPUs.
            with contextlib.suppress(driver.NVMLError):
                device = driver.nvmlDeviceGetHandleByIndex(index)
                major, minor = driver.nvmlDeviceGetCudaComputeCapability(device)
                cuda = driver.nvmlSystemGetCudaDriverVersion() // 1000
                gpus.append(DriverGpu(driver.nvmlDeviceGetName(device), (major, minor), cuda))
    return gpus


def has_kernels(torch: Torch, gpu: DriverGpu) -> bool:
    """Machine code serves later GPUs of its own generation; PTX serves all later ones."""
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.architectures)):
        built = divmod(int(number), 10)
        if built <= gpu.capability and (kind == "compute" or built[0] == gpu.capability[0]):
            return True
    return False


def torch_advice(torch: Torch, gpus: Sequence[DriverGpu]) -> list[str]:
    """For each GPU model that this torch cannot drive, which build of torch can."""
    advice = [_kernel_advice(torch, gpu) for gpu in gpus if not has_kernels(torch, gpu)]
    needed = int((torch.cuda or "0").split(".")[0])
    advice += [
        f"torch {torch.version} needs a driver for CUDA {needed}, and this host's stops at CUDA "
        f"{gpu.driver_cuda}.\nUpdate the driver, or install a CUDA {gpu.driver_cuda} build of "
        "PyTorch, then run `hvdtrain setup` again."
        for gpu in gpus
        if has_kernels(torch, gpu) and gpu.driver_cuda < needed
    ]
    return list(dict.fromkeys(advice))


def _kernel_advice(torch: Torch, gpu: DriverGpu) -> str:
    build = f"CUDA {torch.cuda}" if torch.cuda else "no CUDA"
    problem = (
        f"torch {torch.version} ({build}) has no kernels for this host's {gpu.name} "
        f"(compute capability {gpu.capability[0]}.{gpu.capability[1]})."
    )
    if gpu.capability < OLDEST_IN_CUDA_12_6_BUILD:
        return f"{problem} No current build of PyTorch supports it."
    if gpu.capability < OLDEST_IN_CURRENT_BUILDS:
        wanted = "PyTorch's CUDA 12.6 build (cu126) and a CUDA 12 toolkit"
    else:
        wanted = "PyTorch's newest CUDA build and a toolkit of the same major version"
    return f"{problem}\nInstall {wanted}, then run `hvdtrain setup` again."
