"""A stand-in for CUDA devices on a CPU build of torch, so that tests take the `cuda` branches.

A process started with `environment()` sees GPUs. Their tensors obey CUDA's rules and are computed
by the CPU's kernels. It cannot show NCCL, a GPU's rounding, speed or memory, or a true race.
"""

import functools
import hashlib
import importlib.util
import os
import subprocess
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).parent


def why_unavailable():
    if (_torch_folder() / "lib" / "libtorch_cuda.so").exists():
        return "the stand-in GPU needs a CPU build of torch"
    return None


def environment(gpus=1):
    """Return the variables that give a Python process, and all that it starts, `gpus` GPUs."""
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = dict.fromkeys([str(HERE.parent / "site"), str(HERE.parent), *filter(None, others)])
    return {
        "PYTHONPATH": os.pathsep.join(path),
        "STANDIN_SHIM": str(_shim()),
        "STANDIN_GPUS": str(gpus),
    }


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


@functools.cache
def _shim():
    """Compile shim.cpp once for each source and torch."""
    from filelock import FileLock

    source, torch = HERE / "shim.cpp", _torch_folder()
    key = hashlib.sha256(f"{source.read_text()} {torch} {metadata.version('torch')}".encode())
    library = HERE / "__pycache__" / f"shim-{key.hexdigest()[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            staging = library.with_suffix(".draft")
            words = ["c++", "-std=c++20", "-shared", "-fPIC", source, f"-I{torch}/include"]
            words += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*words, "-o", staging], check=True, timeout=300)
            staging.replace(library)
    return library
