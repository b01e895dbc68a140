"""Everything that a Horovod wheel depends on, and the cache key made from it."""

import hashlib
import json
import os
import platform
import re
import sys
import sysconfig
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from hvdtrain.errors import UsageError
from hvdtrain.install.mpi import Mpi
from hvdtrain.install.patching import diff_of, patch_files
from hvdtrain.install.source import HOROVOD_VERSION, SOURCE_SHA256

# A part that is not asked for by name is left out in silence when it fails to compile.
BUILD_SETTINGS = {
    **{f"HOROVOD_WITH_{part}": "1" for part in ("PYTORCH", "MPI", "GLOO")},
    **{f"HOROVOD_WITHOUT_{part}": "1" for part in ("TENSORFLOW", "MXNET", "NVTX")},
    "HOROVOD_NCCL_LINK": "SHARED",
    "LDFLAGS": "-s",
}


@dataclass(frozen=True)
class Torch:
    version: str
    commit: str
    cuda: str | None
    architectures: tuple[str, ...]
    cxx_standard: int
    cxx11_abi: bool


@dataclass(frozen=True)
class Target:
    """Environments with equal targets can share one wheel.

    The compiler is left out, and the libraries it links to are in, so that a host with no
    compiler still finds a wheel that was copied into its cache.
    """

    python: str
    system_libraries: str
    torch: Torch
    mpi: str
    system_mpi: bool
    nccl: bool
    run_path: tuple[str, ...]

    @property
    def key(self) -> str:
        diffs = [diff_of(patch) for patch in patch_files()]
        facts = json.dumps([SOURCE_SHA256, diffs, BUILD_SETTINGS, asdict(self)], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    @property
    def label(self) -> str:
        """The wheel's local version, by which an installed build is known again."""
        choices = ["nccl"] * self.nccl + ["systemmpi"] * self.system_mpi
        # The letter stops pip from reading a key of digits as a number.
        return ".".join(["hvdtrain", *choices, f"k{self.key}"])

    @property
    def version(self) -> str:
        return f"{HOROVOD_VERSION}+{self.label}"


def describe_torch() -> Torch:
    import torch

    config = Path(torch.utils.cmake_prefix_path, "Torch", "TorchConfig.cmake")
    stated = re.search(r"CXX_STANDARD (\d+)", config.read_text()) if config.is_file() else None
    # torch.cuda.get_arch_list() is empty on a host with no usable GPU.
    architectures = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    return Torch(
        version=str(torch.__version__),
        commit=torch.version.git_version,
        cuda=torch.version.cuda,
        architectures=tuple((architectures or "").split()),
        cxx_standard=max(17, int(stated[1])) if stated else 20,
        cxx11_abi=torch.compiled_with_cxx11_abi(),
    )


def describe_target(torch: Torch, mpi: Mpi, nccl: bool) -> Target:
    """The target for this interpreter. Needs no compiler and changes nothing."""
    if nccl and not torch.cuda:
        raise UsageError(
            f"NCCL needs a CUDA build of torch, and {sys.prefix} has torch {torch.version}, "
            "which is not one.\nInstall a CUDA build, or build for CPUs alone with --no-nccl."
        )
    folders = [_torch_folder() / "lib", *mpi.library_dirs]
    if nccl:
        folders.append(nccl_home() / "lib")
    return Target(
        python=sysconfig.get_config_var("SOABI"),
        system_libraries=_system_libraries(),
        torch=torch,
        mpi=mpi.name,
        system_mpi=mpi.from_system,
        nccl=nccl,
        run_path=tuple(run_path_entry(folder) for folder in folders),
    )


def run_path_entry(folder: Path) -> str:
    """A library folder as the extension sees it: relative when inside the environment."""
    folder = folder.resolve()
    if not folder.is_relative_to(Path(sys.prefix).resolve()):
        return str(folder)
    extension = Path(sysconfig.get_path("platlib"), "horovod", "torch").resolve()
    return f"$ORIGIN/{os.path.relpath(folder, extension)}"


def nccl_home() -> Path:
    """Prefer the NCCL that torch loads, so that a process holds only one."""
    named = os.environ.get("HOROVOD_NCCL_HOME")
    homes = [Path(named)] if named else [_torch_folder().parent / "nvidia" / "nccl", Path("/usr")]
    for home in homes:
        if (home / "include" / "nccl.h").is_file():
            return home
    raise UsageError(
        f"NCCL was not found: there is no include/nccl.h in {' or '.join(map(str, homes))}.\n"
        "Set HOROVOD_NCCL_HOME to a folder that holds NCCL's include/ and lib/."
    )


def _torch_folder() -> Path:
    import torch

    return Path(torch.__file__).parent


def _system_libraries() -> str:
    """The C library, and the C++ one that torch has loaded: its file name holds its version."""
    loaded = {Path(mapped.path).name for mapped in psutil.Process().memory_maps()}
    cxx = sorted(name for name in loaded if name.startswith("libstdc++.so"))
    return " ".join([*platform.libc_ver(), *cxx])
