"""Horovod's pinned source: fetched through pip, checked and unpacked."""

import hashlib
import tarfile
import tempfile
from pathlib import Path

from hvdtrain.errors import JobError
from hvdtrain.install.programs import pip

HOROVOD_VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
SOURCE_NAME = f"horovod-{HOROVOD_VERSION}"


def fetch_source(cache: Path) -> Path:
    """The checked archive, downloaded only when the cache lacks it."""
    archive = cache / f"{SOURCE_NAME}.tar.gz"
    if not archive.exists():
        print(f"Fetching the source of Horovod {HOROVOD_VERSION}", flush=True)
        _download(archive)
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    if digest != SOURCE_SHA256:
        raise JobError(
            f"{archive} has SHA-256 {digest}, not {SOURCE_SHA256}.\n"
            "Delete it, and `hvdtrain setup` will download it again."
        )
    return archive


def _download(archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
        # pip runs the archive's setup.py even to download it, so it must check the hash first.
        requirement = Path(folder, "requirement.txt")
        requirement.write_text(f"horovod=={HOROVOD_VERSION} --hash=sha256:{SOURCE_SHA256}\n")
        pip(
            "download",
            "--no-deps",
            "--no-binary=horovod",
            "--no-build-isolation",
            f"--requirement={requirement}",
            f"--dest={folder}",
            remedy=f"Check that pip can reach its index, or copy the archive to {archive}.",
        )
        Path(folder, archive.name).replace(archive)


def unpack_source(archive: Path, folder: Path) -> Path:
    with tarfile.open(archive) as tar:
        # Early releases of Python 3.10 and 3.11 have no filters; the hash vouches for the content.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    return folder / SOURCE_NAME
