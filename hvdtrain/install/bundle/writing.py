"""Write a bundle: wheels, Horovod's source, and the script that installs them."""

import base64
import functools
import hashlib
import secrets
import shutil
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import hvdtrain
from hvdtrain.config.sources import SHIPPED
from hvdtrain.distributed.software import PACKAGE
from hvdtrain.errors import UsageError
from hvdtrain.files import cache_folder
from hvdtrain.install.bundle import wheels
from hvdtrain.install.bundle.wheels import Choice, Host
from hvdtrain.install.mpi import OPENMPI_VERSION
from hvdtrain.install.source import fetch_source
from hvdtrain.install.toolchain import OLDEST_CMAKE

_WHEEL = "Wheel-Version: 1.0\nGenerator: hvdtrain\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def known_extras() -> list[str]:
    return metadata.metadata("hvdtrain").get_all("Provides-Extra", [])


def write_bundle(folder: Path, host: Host, extras: Sequence[str]) -> Choice:
    """Write a new folder, whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not empty. Name a new folder.")
    staging = folder.resolve().with_name(f".{folder.resolve().name}.{secrets.token_hex(4)}.tmp")
    try:
        (staging / "wheels").mkdir(parents=True)
        choice = _fill(staging, host, extras)
        staging.replace(folder.resolve())
    except OSError as error:
        raise UsageError(f"{folder} cannot be written: {error}. Choose another folder.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return choice


def _fill(folder: Path, host: Host, extras: Sequence[str]) -> Choice:
    ours = map(Requirement, metadata.requires("hvdtrain") or [])
    tools = [f"openmpi=={OPENMPI_VERSION}", "cmake>={}.{}".format(*OLDEST_CMAKE)]
    needed = [*(each for each in ours if host.needs(each, extras)), *map(Requirement, tools)]
    # Horovod is linked to the MPI of its own environment, so the host's wheel would not do.
    others = {name: version for name, version in host.installed.items() if name != "openmpi"}
    fetch = functools.partial(wheels.download, host=host, folder=folder / "wheels")
    choice = wheels.choose(needed, Host(host.python, host.machine, others), fetch)
    _pack_hvdtrain(folder / "wheels")
    shutil.copy(fetch_source(cache_folder()), folder)
    expected = (f"{name}{versions}\n" for name, versions in sorted(choice.expected.items()))
    (folder / "expected.txt").write_text("".join(expected))
    script = Path(__file__).with_name("install.sh").read_text()
    (folder / "install.sh").write_text(script.replace("@HOST@", f"{host.python} on {host.machine}"))
    (folder / "install.sh").chmod(0o755)
    return choice


def _pack_hvdtrain(folder: Path) -> None:
    """Make a wheel of the running code, which may have no checkout to be built from."""
    distribution, stem = metadata.distribution("hvdtrain"), f"hvdtrain-{hvdtrain.__version__}"
    files = {
        f"{prefix}/{file.relative_to(root)}": file.read_bytes()
        for prefix, root in (("hvdtrain", PACKAGE), ("hvdtrain/conf", SHIPPED))
        for file in sorted(root.rglob("[!.]*"))
        if file.is_file() and file.suffix != ".pyc"
    }
    texts = {
        "METADATA": distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"),
        "entry_points.txt": distribution.read_text("entry_points.txt"),
        "WHEEL": _WHEEL,
    }
    files |= {f"{stem}.dist-info/{name}": (text or "").encode() for name, text in texts.items()}
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
