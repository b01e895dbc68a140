"""Decides which Horovod this environment needs, and puts it there."""

import os
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass

from hvdtrain.errors import JobError, UsageError
from hvdtrain.install.cache import obtain_wheel
from hvdtrain.install.gpus import DriverGpu, find_gpus, has_kernels, torch_advice
from hvdtrain.install.mpi import (
    Mpi,
    install_wheel_mpi,
    remove_wheel_mpi,
    system_mpi,
    wheel_mpi,
)
from hvdtrain.install.programs import installed_version, pip
from hvdtrain.install.target import Target, Torch, describe_target, describe_torch
from hvdtrain.install.verify import verify_horovod


@dataclass(frozen=True)
class Request:
    """What the user asked for. A choice left as None follows the host and the installed build."""

    nccl: bool | None = None
    system_mpi: bool | None = None
    force: bool = False


def set_up(request: Request) -> None:
    """Leave a working Horovod in this environment, changing nothing if one is there."""
    torch, gpus = describe_torch(), find_gpus()
    for advice in torch_advice(torch, gpus):
        _warn(advice)
    installed = installed_version("horovod")
    foreign = installed and "hvdtrain" not in _labels(installed)
    if foreign and not request.force and _keep_users_build(request, bool(gpus)):
        return
    target, mpi = choose_target(request, torch, gpus, installed)
    if request.force or installed != target.version:
        _install(target, mpi, request.force)
    else:
        print("Horovod is up to date; checking it", flush=True)
    if mpi.from_system:
        remove_wheel_mpi()
    else:
        install_wheel_mpi()
    try:
        backends = verify_horovod()
    except JobError as error:
        raise JobError(f"{error}\nTo build Horovod afresh: hvdtrain setup --force") from None
    print(
        f"Horovod is ready: {', '.join(backends)}; torch {torch.version}; {mpi.name}. "
        "A two-rank allreduce passed."
    )


def choose_target(
    request: Request, torch: Torch, gpus: Sequence[DriverGpu], installed: str | None
) -> tuple[Target, Mpi]:
    labels = _labels(installed or "")
    nccl, from_system = request.nccl, request.system_mpi
    if nccl is None:
        # A login node has no GPU, and must not undo the NCCL build that its cluster runs.
        had_nccl = "nccl" in labels and torch.cuda is not None
        nccl = had_nccl or any(has_kernels(torch, gpu) for gpu in gpus)
    if from_system is None:
        from_system = "systemmpi" in labels
    mpi = system_mpi() if from_system else wheel_mpi()
    return describe_target(torch, mpi, nccl), mpi


def _labels(version: str) -> list[str]:
    return version.partition("+")[2].split(".")


def _keep_users_build(request: Request, has_gpu: bool) -> bool:
    print("Checking the Horovod that is already installed", flush=True)
    try:
        backends = verify_horovod()
    except JobError as error:
        _warn(f"The installed Horovod does not work, so it will be replaced. {error}")
        return False
    if request.nccl and "NCCL" not in backends:
        print("It has no NCCL, so it will be replaced", flush=True)
        return False
    if has_gpu and "NCCL" not in backends:
        _warn(
            "This Horovod has no NCCL, so gradients will travel through host memory.\n"
            "To replace it: hvdtrain setup --nccl"
        )
    print(f"Keeping your own Horovod: {', '.join(backends)}. A two-rank allreduce passed.")
    return True


def _install(target: Target, mpi: Mpi, rebuild: bool) -> None:
    packages = sysconfig.get_path("platlib")
    if not os.access(packages, os.W_OK):
        raise UsageError(
            f"Horovod cannot be installed: {packages} is not writable.\n"
            "Install hvdtrain in a virtual environment of your own (python3 -m venv DIR)."
        )
    backends = "MPI, Gloo and NCCL" if target.nccl else "MPI and Gloo"
    print(f"Setting up Horovod with {backends} for torch {target.torch.version}", flush=True)
    wheel = obtain_wheel(target, mpi, rebuild)
    remedy = "To build the wheel afresh: hvdtrain setup --force"
    pip("install", "--no-deps", "--no-index", "--force-reinstall", wheel, remedy=remedy)


def _warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)
