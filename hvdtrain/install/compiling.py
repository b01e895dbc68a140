"""Compiles the patched source into a wheel, showing progress."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import psutil
from tqdm import tqdm

from hvdtrain.errors import JobError
from hvdtrain.install.mpi import Mpi
from hvdtrain.install.programs import PIP, started, tail
from hvdtrain.install.target import BUILD_SETTINGS, Target, nccl_home
from hvdtrain.install.toolchain import cuda_capabilities, cuda_home, find_cmake

BYTES_PER_BUILD_JOB = 2 * 2**30
MAX_BUILD_JOBS = 16


def compile_wheel(source: Path, target: Target, mpi: Mpi, scratch: Path, log: Path) -> Path:
    env = build_environment(target, mpi, scratch)
    command = [*PIP, "wheel", "--verbose", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    print(f"Compiling Horovod, which takes some minutes. Log: {log}", flush=True)
    with (
        log.open("w", buffering=1, encoding="utf-8") as file,
        started([*command, f"--wheel-dir={scratch}", source], env) as process,
    ):
        _show_progress(_percentages(process.stdout or (), file))
        process.wait()
    if process.returncode != 0:
        raise JobError(
            f"Horovod did not compile against torch {target.torch.version}:\n"
            f"{first_error(log.read_text(encoding='utf-8'))}\n"
            f"The whole output is in {log}. To try another compiler, name it in CXX and CC."
        )
    return next(scratch.glob("horovod-*.whl"))


def build_environment(target: Target, mpi: Mpi, scratch: Path) -> dict[str, str]:
    # Stray settings would change the wheel without changing its key.
    stray = re.compile(r"HOROVOD_.*|C(XX|UDA)?FLAGS|CCL_ROOT|CMAKE_GENERATOR|MAKE(FLAGS|LEVEL)")
    env = {name: value for name, value in os.environ.items() if not stray.fullmatch(name)}
    env |= BUILD_SETTINGS | {
        "HOROVOD_CMAKE": str(find_cmake(scratch)),
        "HOROVOD_LOCAL_VERSION": target.label,
        "HVDTRAIN_CXX_STANDARD": str(target.torch.cxx_standard),
        "HVDTRAIN_RUN_PATH": ":".join(target.run_path),
        "MPI_HOME": str(mpi.prefix),
        "MAKEFLAGS": f"-j{_build_jobs()}",
    }
    if target.nccl:
        env |= _nccl_environment(target, scratch)
    return env


def _nccl_environment(target: Target, scratch: Path) -> dict[str, str]:
    cuda, nccl = cuda_home(target), nccl_home()
    # The linker looks for libnccl.so, and pip installs only libnccl.so.2.
    links = scratch / "nccl"
    links.mkdir()
    if (library := nccl / "lib" / "libnccl.so.2").exists():
        (links / "libnccl.so").symlink_to(library)
    return {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_HOME": str(nccl),
        "HOROVOD_NCCL_LIB": str(links),
        "HOROVOD_BUILD_CUDA_CC_LIST": ",".join(map(str, cuda_capabilities(target, cuda))),
        "HOROVOD_CUDA_HOME": str(cuda),
        "CUDA_HOME": str(cuda),
        "PATH": os.pathsep.join([str(cuda / "bin"), *os.get_exec_path()]),
    }


def _build_jobs() -> int:
    memory_allows = psutil.virtual_memory().available // BYTES_PER_BUILD_JOB
    return max(1, min(len(os.sched_getaffinity(0)), memory_allows, MAX_BUILD_JOBS))


def _percentages(lines: Iterable[str], log: TextIO) -> Iterator[int]:
    """Copy the build's output to the log, and pick out how far make has come."""
    for line in lines:
        log.write(line)
        if mark := re.match(r"\s*\[\s*(\d+)%\]", line):
            yield int(mark[1])


def _show_progress(percentages: Iterable[int]) -> None:
    if sys.stdout.isatty():
        with tqdm(total=100, bar_format="{l_bar}{bar}| {elapsed}", file=sys.stdout) as bar:
            for percent in percentages:
                bar.update(max(0, percent - bar.n))
        return
    shown = 0
    for percent in percentages:
        if percent // 10 > shown // 10:
            shown = percent
            print(f"  {percent}%", flush=True)


def first_error(output: str) -> str:
    """pip's last words hide the cause, which is usually the first error."""
    found = re.search(r"^.*(CMake Error|error:|Killed signal).*(\n.*){0,5}", output, re.MULTILINE)
    return tail(found[0] if found else output)
