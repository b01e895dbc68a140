"""What torch compiles while a job runs, and whether this host can."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from hvdtrain.errors import UsageError


def missing_tool(on_gpu: bool) -> str | None:
    """Triton builds its launchers in C, and torch.compile its CPU kernels in C++."""
    variable, usual = ("CC", ["gcc", "clang"]) if on_gpu else ("CXX", ["g++"])
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    if not any(map(shutil.which, names)):
        return names[0]
    return None if Path(sysconfig.get_path("include"), "Python.h").is_file() else "Python.h"


def check_compile(on_gpu: bool) -> None:
    if missing := missing_tool(on_gpu):
        raise UsageError(
            f"train.compile needs {missing}, which this host lacks. Install a compiler and "
            "Python's headers (apt install g++ python3-dev), or set train.compile=false."
        )


def use_prebuilt_kernels() -> None:
    """Keep torch from sending ordinary operations, such as an outer product, to Triton."""
    # TORCH_DISABLE_NATIVE_JIT=1 does the same, but only if it is set before torch is imported.
    if native := getattr(torch.backends, "python_native", None):
        native.triton.disable()
