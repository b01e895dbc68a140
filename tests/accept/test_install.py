"""hvdtrain works when installed outside the checkout. These tests download packages."""

import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from hvdtrain.cluster.build.programs import started

ROOT = Path(__file__).parents[2]
CUDA_TORCH = "torch==2.14.1"

pytestmark = [pytest.mark.accept, pytest.mark.timeout(3600)]


class Environment:
    """A new virtual environment, used from a folder that knows nothing of the checkout."""

    def __init__(self, folder: Path):
        self.folder, self.prefix = folder, folder / "venv"
        ours = sysconfig.get_path("scripts")
        path = [str(self.prefix / "bin"), *(entry for entry in os.get_exec_path() if entry != ours)]
        self.variables = {**os.environ, "PATH": os.pathsep.join(path), "PYTHONPATH": ""}
        self.run(sys.executable, "-m", "venv", self.prefix)

    def run(self, *command) -> str:
        with started(command, self.variables, self.folder) as process:
            output, _ = process.communicate(timeout=1800)
        assert process.returncode == 0, output
        return output

    def file(self, pattern: str) -> Path:
        (found,) = self.prefix.glob(f"lib/*/site-packages/{pattern}")
        return found


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The last commit, installed and set up, with what the set-up printed."""
    env = Environment(tmp_path_factory.mktemp(request.param))
    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        env.run("pip", "wheel", "--no-deps", source)
        (source,) = env.folder.glob("hvdtrain-*.whl")
    env.run("pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
    yield env, env.run("hvdtrain", "setup")
    shutil.rmtree(env.prefix)


def test_setup_proves_horovod_once_and_then_leaves_it(installed):
    env, output = installed
    assert "Setting up Horovod" in output and "allreduce passed" in output
    assert "up to date" in env.run("hvdtrain", "setup")


def test_the_extension_loads_this_environments_libraries(installed):
    env, _ = installed
    libraries = env.run("ldd", env.file("horovod/torch/mpi_lib_v2*.so"))
    for name in ("libmpi", "libtorch_cpu"):
        assert re.search(rf"{name}\.so\S* => {re.escape(str(env.prefix))}/", libraries), libraries


def test_the_default_run_trains_on_two_ranks(installed):
    env, _ = installed
    env.run("horovodrun", "-np", "2", "python", "-m", "hvdtrain")
    (file,) = env.folder.glob("runs/**/summary.json")
    summary = json.loads(file.read_text())
    assert (summary["status"], summary["world_size"]) == ("finished", 2)
    assert summary["val"]["accuracy"] >= 0.97


def test_the_users_own_horovod_is_kept_until_it_breaks(installed):
    env, _ = installed
    # Without our label in its version, a build is the user's own.
    metadata = env.file("horovod-*.dist-info/METADATA")
    metadata.write_text(re.sub(r"\+hvdtrain\S*", "", metadata.read_text()))
    metadata.parent.rename(metadata.parent.with_name("horovod-0.28.1.dist-info"))
    assert "Keeping your own Horovod" in env.run("hvdtrain", "setup")
    assert env.file("horovod-0.28.1.dist-info")

    env.file("horovod/torch/mpi_lib_v2*.so").write_bytes(b"")
    output = env.run("hvdtrain", "setup")
    assert "will be replaced" in output and "Horovod is ready" in output


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs a CUDA toolkit")
def test_the_nccl_build_compiles(tmp_path):
    env = Environment(tmp_path)
    env.variables["HVDTRAIN_CACHE"] = str(tmp_path / "cache")
    try:
        env.run("pip", "install", "--no-compile", CUDA_TORCH, f"git+{ROOT.as_uri()}")
        output = env.run("hvdtrain", "setup", "--nccl")
        assert "Compiling" in output and "ready: MPI, Gloo, NCCL" in output
        assert "[X] NCCL" in env.run("horovodrun", "--check-build")
        assert "ready: MPI, Gloo, NCCL" in env.run("hvdtrain", "setup")
    finally:
        shutil.rmtree(env.prefix)
