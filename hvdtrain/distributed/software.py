"""Which software this process runs, in a form that hosts can compare."""

import hashlib
import platform
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import hvdtrain

LIBRARIES = ("torch", "horovod", "mpi4py", "numpy", "hydra-core", "safetensors", "pillow")
PACKAGE = Path(hvdtrain.__file__).parent


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "hvdtrain": hvdtrain.__version__}
    for name in LIBRARIES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "absent"
    return found


def installation() -> dict[str, str]:
    """Return the Python path, the main libraries' versions and a hash of this package."""
    return {
        "the Python path": sys.executable,
        **{f"the version of {name}": version for name, version in versions().items()},
        "hvdtrain's code": _digest(*sorted(PACKAGE.rglob("[!.]*.py"))),
    }


def imported() -> dict[str, str]:
    """Return the version of each imported library, and a hash of each of the user's modules."""
    standard = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    installed = (*standard, str(PACKAGE))
    found = {}
    for name, module in list(sys.modules.items()):
        facts = getattr(module, "__dict__", {})
        file, version = facts.get("__file__"), facts.get("__version__")
        if not isinstance(file, str):
            continue
        if not file.startswith(installed) and "-packages/" not in file and Path(file).is_file():
            found[f"the code of {name}"] = _digest(Path(file))
        elif "." not in name and isinstance(version, str):
            found[f"the version of {name}"] = str(version)
    return found


def _digest(*files: Path) -> str:
    contents = (file.read_bytes().replace(b"\r\n", b"\n") for file in files)
    return hashlib.sha256(b"".join(contents)).hexdigest()[:12]


def has_fsdp2() -> bool:
    """train.shard=weights uses recent parts of FSDP2, such as `reset_iter_state`."""
    return tuple(map(int, metadata.version("torch").split(".")[:2])) >= (2, 13)
