"""Built wheels, one folder for each target, shared by all of a user's environments."""

import json
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from hvdtrain.errors import UsageError
from hvdtrain.files import cache_folder
from hvdtrain.install.compiling import compile_wheel
from hvdtrain.install.mpi import Mpi, install_wheel_mpi
from hvdtrain.install.patching import apply_patches
from hvdtrain.install.source import fetch_source, unpack_source
from hvdtrain.install.target import Target
from hvdtrain.install.toolchain import check_tools


def wheel_folder(target: Target) -> Path:
    return cache_folder() / "wheels" / target.key


def cached_wheel(target: Target) -> Path | None:
    """The wheel for `target`, if one has been built or copied here."""
    return next(wheel_folder(target).glob("horovod-*.whl"), None)


def obtain_wheel(target: Target, mpi: Mpi, rebuild: bool = False) -> Path:
    """The wheel for `target`, built once however many processes ask at the same time."""
    if not rebuild and (wheel := cached_wheel(target)):
        print(f"Using the cached {wheel}", flush=True)
        return wheel
    check_tools(target)
    if " " in str(mpi.prefix):
        raise UsageError(
            f"MPI's compiler cannot work in {mpi.prefix}, which has a space in its path. "
            "Install MPI, or the environment that holds it, in a folder without one."
        )
    lock = _acquire(wheel_folder(target))
    try:
        return (not rebuild and cached_wheel(target)) or _build(target, mpi)
    finally:
        lock.release()


def _acquire(folder: Path) -> FileLock:
    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        print(f"Waiting for another process that is building in {folder}", flush=True)
        lock.acquire()
    except OSError as error:
        raise UsageError(
            f"Cannot write to the cache {folder}: {error.strerror}.\n"
            "Set HVDTRAIN_CACHE to a folder that you can write to."
        ) from error
    return lock


def _build(target: Target, mpi: Mpi) -> Path:
    folder = wheel_folder(target)
    archive = fetch_source(cache_folder())
    if not mpi.from_system:
        install_wheel_mpi()
    (folder / "target.json").write_text(json.dumps(asdict(target), indent=2) + "\n")
    with tempfile.TemporaryDirectory(prefix="hvdtrain-") as scratch:
        source = unpack_source(archive, Path(scratch))
        apply_patches(source)
        built = compile_wheel(source, target, mpi, Path(scratch), folder / "build.log")
        # Readers take no lock, so the wheel must appear whole.
        return Path(shutil.copy(built, folder / "partial")).replace(folder / built.name)
