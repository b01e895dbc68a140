"""The Horovod that `hvdtrain setup` has installed in this environment."""

import os
import signal
import sys
import sysconfig
import time
from importlib import metadata
from pathlib import Path

import psutil
import pytest

from hvdtrain.errors import JobError
from hvdtrain.install.programs import installed_version, started
from hvdtrain.install.verify import verify_horovod

HOROVODRUN = Path(sysconfig.get_path("scripts"), "horovodrun")

pytestmark = pytest.mark.skipif(
    "+hvdtrain" not in (installed_version("horovod") or ""),
    reason="this environment's Horovod was not built by `hvdtrain setup`",
)

WAITING_WORKER = """
import os, pathlib, signal, time
signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path(f"signalled-{os.getpid()}").touch())
pathlib.Path(f"ready-{os.getpid()}").touch()
time.sleep(90)
"""


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def pids(folder: Path, state: str) -> set[int]:
    return {int(file.name.split("-")[1]) for file in folder.glob(f"{state}-*")}


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_second_setup_changes_nothing(tmp_path):
    def installed_files():
        return {file: file.locate().stat().st_mtime_ns for file in metadata.files("horovod")}

    before = installed_files()
    env = {**os.environ, "HVDTRAIN_CACHE": str(tmp_path / "cache"), "PIP_NO_INDEX": "1"}
    with started([sys.executable, "-m", "hvdtrain", "setup"], env) as setup:
        output, _ = setup.communicate(timeout=120)
    assert setup.returncode == 0, output
    assert "up to date" in output and "MPI, Gloo" in output and "allreduce passed" in output
    assert installed_files() == before
    assert not (tmp_path / "cache").exists()


def test_the_proof_fails_with_the_workers_own_error(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('undefined symbol: c10')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(JobError, match="undefined symbol: c10"):
        verify_horovod()


def test_the_extension_does_not_name_the_environment_it_was_built_in():
    (extension,) = [file for file in metadata.files("horovod") if file.suffix == ".so"]
    content = extension.read_binary()
    assert b"$ORIGIN/../../torch/lib" in content
    assert f"{sys.prefix}/lib:".encode() not in content
    assert f"{sys.prefix}/lib\0".encode() not in content


def test_horovodrun_starts_more_ranks_than_cores_without_activation(tmp_path):
    folders = [folder for folder in os.get_exec_path() if Path(folder) != HOROVODRUN.parent]
    env = {**os.environ, "PATH": os.pathsep.join(folders)}
    ranks = len(os.sched_getaffinity(0)) + 2
    worker = "import os, sys; open(str(os.getpid()), 'w').write(sys.prefix)"
    with started([HOROVODRUN, "-np", str(ranks), "python", "-c", worker], env, tmp_path) as job:
        output, _ = job.communicate(timeout=60)
    assert job.returncode == 0, output
    assert [file.read_text() for file in tmp_path.iterdir()] == [sys.prefix] * ranks


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
def test_signals_to_horovodrun_reach_the_workers(tmp_path, ending):
    command = [HOROVODRUN, "-np", "2", sys.executable, "-c", WAITING_WORKER]
    with started(command, cwd=tmp_path) as job:
        try:
            wait_until(lambda: len(pids(tmp_path, "ready")) == 2)
            job.send_signal(signal.SIGUSR1)
            wait_until(lambda: pids(tmp_path, "signalled") == pids(tmp_path, "ready"))
            assert job.poll() is None
            job.send_signal(ending)
            job.wait(timeout=30)
            wait_until(lambda: not any(map(is_running, pids(tmp_path, "ready"))))
        finally:
            for pid in filter(is_running, pids(tmp_path, "ready")):
                os.kill(pid, signal.SIGKILL)


def test_launches_can_share_the_launchers_cache(tmp_path):
    script = (
        "from horovod.runner.util.cache import Cache\n"
        "for turn in range(500): Cache('.', 60, 'hosts').put(turn % 50, True)"
    )
    command = [sys.executable, "-c", script]
    with started(command, cwd=tmp_path) as first, started(command, cwd=tmp_path) as second:
        outputs = [process.communicate(timeout=60)[0] for process in (first, second)]
    assert outputs == ["", ""]
