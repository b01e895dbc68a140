"""Finds the tools of a build, and names all that are missing before it starts."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from hvdtrain.errors import UsageError
from hvdtrain.install.programs import output_of, pip
from hvdtrain.install.target import Target

OLDEST_CMAKE = (3, 18)  # The first that knows C++17 for CUDA.
TOOLKITS_FOLDER = Path("/usr/local")
INSTALL_COMPILER = "apt install build-essential, or dnf install gcc-c++ make"


def check_tools(target: Target) -> None:
    problems = _compiler_problems(target.torch.cxx_standard)
    if not shutil.which("make"):
        problems.append(f"make is not on PATH. Install it ({INSTALL_COMPILER}).")
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.is_file():
        problems.append(
            f"Python's headers are missing: there is no {header}. "
            "Install them (apt install python3-dev, or dnf install python3-devel)."
        )
    if target.nccl:
        try:
            cuda_home(target)
        except UsageError as error:
            problems.append(str(error))
    if problems:
        raise UsageError("Horovod cannot be built here yet:\n- " + "\n- ".join(problems))


def _compiler_problems(standard: int) -> list[str]:
    problems = []
    for variable, default, language in (("CXX", "c++", "C++"), ("CC", "cc", "C")):
        command = shlex.split(os.environ.get(variable, "")) or [default]
        if not shutil.which(command[0]):
            problems.append(
                f"There is no {language} compiler: {command[0]} was not found. "
                f"Install one ({INSTALL_COMPILER}), or name yours in {variable}."
            )
        elif variable == "CXX" and not _accepts_standard(command, standard):
            problems.append(
                f"{command[0]} cannot compile C++{standard}, which torch's headers need. "
                "Name a newer compiler in CXX and CC."
            )
    return problems


def _accepts_standard(compiler: list[str], standard: int) -> bool:
    command = [*compiler, f"-std=c++{standard}", "-fsyntax-only", "-x", "c++", "-"]
    return subprocess.run(command, input=b"#include <string>", capture_output=True).returncode == 0


def cuda_home(target: Target) -> Path:
    """A CUDA toolkit of the same major version as torch's."""
    wanted = str(target.torch.cuda).split(".")[0]
    others = []
    for home in _toolkit_candidates():
        release = re.search(r"release ((\d+)\.\d+)", output_of(home / "bin" / "nvcc", "--version"))
        if release and release[2] == wanted:
            return home
        others.append(f"{home} has " + (f"CUDA {release[1]}" if release else "no bin/nvcc"))
    raise UsageError(
        f"NCCL support for torch {target.torch.version} needs a CUDA {wanted} toolkit, and "
        f"{', '.join(others) or 'nvcc is not on PATH'}. Install one and set CUDA_HOME to it, or "
        "build for CPUs alone: hvdtrain setup --no-nccl"
    )


def _toolkit_candidates() -> list[Path]:
    if named := os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME"):
        return [Path(named)]
    homes = sorted(TOOLKITS_FOLDER.glob("cuda*"))
    if nvcc := shutil.which("nvcc"):
        home = Path(nvcc).resolve().parents[1]
        # The nvcc on PATH may be a script that stands in for a toolkit elsewhere.
        homes.insert(0 if (home / "include" / "cuda_runtime.h").is_file() else len(homes), home)
    return homes


def cuda_capabilities(target: Target, home: Path) -> list[int]:
    """Every GPU that both torch and nvcc support, so that the wheel suits other hosts too."""
    of_torch = re.findall(r"_(\d+)", " ".join(target.torch.architectures))
    of_nvcc = re.findall(r"sm_(\d+)", output_of(home / "bin" / "nvcc", "--list-gpu-code"))
    return sorted(map(int, set(of_torch) & set(of_nvcc)))


def find_cmake(scratch: Path) -> Path:
    """The CMake on PATH, or else one that pip puts in `scratch` for this build alone."""
    if found := shutil.which("cmake"):
        version = re.search(r"(\d+)\.(\d+)", output_of(found, "--version"))
        if version and (int(version[1]), int(version[2])) >= OLDEST_CMAKE:
            return Path(found)
    print("Fetching CMake for this build", flush=True)
    requirement = "cmake>={}.{}".format(*OLDEST_CMAKE)
    pip("install", "--only-binary=cmake", f"--target={scratch / 'cmake'}", requirement)
    return scratch / "cmake" / "cmake" / "data" / "bin" / "cmake"
