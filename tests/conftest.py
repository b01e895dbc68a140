import functools
import gc
import inspect
import logging
import os
import tarfile
from pathlib import Path

import config_cache
import harness
import pytest
import s3
import standin
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Threads that wait for each other are slow on a busy machine.
torch.set_num_threads(1)

_BESIDE = Path(__file__).resolve().parents[2] / "shared" / "data"
SHARED = Path(os.getenv("HVDTRAIN_SAMPLE_DATA", _BESIDE))

_source = functools.cache(inspect.getsource)


def pytest_addoption(parser):
    parser.addoption(
        "--on",
        choices=["cpu", "standin", "cuda"],
        default="cpu",
        help="standin: every job gets stand-in GPUs. cuda: the `gpu` fixture gives the real ones",
    )


def pytest_configure(config):
    if config.getoption("on") != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise pytest.UsageError(f"--on=cuda needs a GPU, and torch {torch.__version__} finds none.")
    if config.getoption("on") == "standin":
        os.environ.update(standin.environment(gpus=4))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        fixtures = {"standin_gpus", "gpu", "cluster", "s3_server"} & set(item.fixturenames)
        if fixtures or parameters.get("each_device") == "standin":
            item.add_marker("launches")
        if item.path.parent != harness.TESTS:
            item.add_marker("slow")
        elif _asks_for_ranks(item):
            item.add_marker("ranks")
        if not any(mark.name in ("launches", "slow") for mark in item.iter_markers()):
            item.add_marker("quick")
    gc.freeze()  # or each run in this process would walk all that has been imported


def _asks_for_ranks(item):
    """A test that this misses still passes, after it has waited for a job of its own."""
    fixtures = [getattr(item.module, name, None) for name in item.fixturenames]
    sources = map(_source, [item.function, *filter(callable, fixtures)])
    return any("ranks=" in source or "kept_job" in source for source in sources)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    on = item.config.getoption("on")
    harness.quick = bool(item.get_closest_marker("quick")) and on == "cpu"
    plain = on == "cuda" or item.path.parent.name in ("accept", "install")
    os.environ["QUICK_START"] = "" if plain else "1"


def pytest_collection_finish(session):
    """Where many tests need them, let the kept jobs start side by side."""
    needs = sum(bool(item.get_closest_marker("ranks")) for item in session.items)
    if needs > 15 and not session.config.option.collectonly:
        harness.kept_job(3), harness.kept_job(2)


@pytest.fixture(autouse=True)
def cached_configs(request, monkeypatch):
    """Except for the tests of how hvdtrain treats Hydra itself."""
    if "hydra" not in request.node.name:
        config_cache.install(monkeypatch.setattr)


def pytest_sessionfinish():
    for job in list(harness.kept_jobs.values()):
        job.close()


@pytest.fixture
def standin_gpus(monkeypatch):
    """Give the jobs that this test starts stand-in GPUs; call it to set how many."""
    if reason := standin.why_unavailable():
        pytest.skip(reason)

    def give(count):
        for name, value in standin.environment(count).items():
            monkeypatch.setenv(name, value)

    give(4)
    return give


@pytest.fixture
def gpu(request, monkeypatch):
    """Give this test's jobs a GPU: a real one under --on=cuda, and otherwise a stand-in."""
    for name in ("NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_NET"):
        monkeypatch.delenv(name, raising=False)
    if request.config.getoption("on") != "cuda":
        request.getfixturevalue("standin_gpus")(1)


@pytest.fixture(params=["cpu", "standin"])
def each_device(request):
    """Run a test again with a GPU job's defaults: loader workers, pinned memory and streams."""
    if request.param == "standin":
        request.getfixturevalue("standin_gpus")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Return a function that gives a sample data file's path, unpacking archives side by side."""
    scratch, unpacked = tmp_path_factory.mktemp("samples"), set()

    def get(name):
        if not (SHARED / name).exists():
            pytest.skip(f"the sample data {name} is not in HVDTRAIN_SAMPLE_DATA")
        if not name.endswith(".tar.gz"):
            return SHARED / name
        if name not in unpacked:
            with tarfile.open(SHARED / name) as archive:
                archive.extractall(scratch, filter="data")
            unpacked.add(name)
        return scratch

    return get


@pytest.fixture(scope="module")
def s3_server():
    if reason := s3.why_unavailable():
        pytest.skip(reason)
    with s3.S3Server() as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """Return an empty place on a real S3 server, which this test's jobs have the keys to."""
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()
    for name, value in {**s3_server.environment(), "AWS_MAX_ATTEMPTS": "1"}.items():
        monkeypatch.setenv(name, value)
    yield s3_server.new_url()
    s3_server.set_mode("")


@pytest.fixture
def said(caplog, monkeypatch):
    """Collect what hvdtrain tells the user."""
    monkeypatch.setattr(logging.getLogger("hvdtrain"), "propagate", True)
    caplog.set_level(logging.INFO, "hvdtrain")
    return caplog


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Keep a test's data indexes out of the user's cache."""
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
