import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Threads that wait for each other are slow on a busy machine.
torch.set_num_threads(1)

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Return a function that gives a sample data file's path, unpacking archives side by side."""
    scratch, unpacked = tmp_path_factory.mktemp("samples"), set()

    def get(name):
        if not (SHARED / name).exists():
            pytest.skip(f"the sample data {name} is not beside the checkout")
        if not name.endswith(".tar.gz"):
            return SHARED / name
        if name not in unpacked:
            with tarfile.open(SHARED / name) as archive:
                archive.extractall(scratch, filter="data")
            unpacked.add(name)
        return scratch

    return get


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Keep a test's data indexes out of the user's cache."""
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
