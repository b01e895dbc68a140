"""hvdtrain works when installed outside the checkout. These tests download packages."""

import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import manual
import pytest
from testbed import Cluster, why_unavailable

from hvdtrain.install.programs import output_of, started

ROOT = Path(__file__).parents[2]
CUDA_TORCH = "torch==2.14.1"
# What a typical GPU image has: no MPI and no Hydra.
GPU_IMAGE = """torch==2.11.0 transformers==5.17.0 cloudpickle cmake matplotlib mpi4py nvidia-ml-py
    protobuf psutil sacrebleu scikit-learn sentencepiece toolz"""

pytestmark = [pytest.mark.accept, pytest.mark.timeout(3600)]


class Environment:
    """A new virtual environment, used from a folder that knows nothing of the checkout."""

    def __init__(self, folder: Path, python=sys.executable):
        self.folder, self.prefix = folder, folder / "venv"
        ours = sysconfig.get_path("scripts")
        path = [str(self.prefix / "bin"), *(entry for entry in os.get_exec_path() if entry != ours)]
        self.variables = {**os.environ, "PATH": os.pathsep.join(path), "PYTHONPATH": ""}
        self.run(python, "-m", "venv", self.prefix)

    def run(self, *command) -> str:
        with started(command, self.variables, self.folder) as process:
            output, _ = process.communicate(timeout=3000)
        assert process.returncode == 0, output
        return output

    def file(self, pattern: str) -> Path:
        (found,) = self.prefix.glob(f"lib/*/site-packages/{pattern}")
        return found

    def build_wheel(self) -> Path:
        self.run("pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}")
        (wheel,) = self.folder.glob("hvdtrain-*.whl")
        return wheel


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The last commit, installed and set up, with what the set-up printed."""
    env = Environment(tmp_path_factory.mktemp(request.param))
    source = env.build_wheel() if request.param == "wheel" else f"git+{ROOT.as_uri()}"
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


def ran_an_installed_copy(run):
    return re.search(
        r"(?m)^hvdtrain==\S+  # from ", (run / "jobs/job-0001/packages.txt").read_text()
    )


def test_the_tutorial_runs(installed, tmp_path):
    env, _ = installed
    manual.Reader(tmp_path, env.variables).follow(manual.TUTORIAL_ON_ONE_HOST)
    assert ran_an_installed_copy(tmp_path / "tutorial/runs/a")


@pytest.mark.skipif(bool(why_unavailable()), reason="needs the test cluster")
def test_the_tutorial_runs_on_three_hosts(installed):
    env, _ = installed
    with Cluster() as cluster:
        manual.follow_tutorial_on_three_hosts(cluster, env.variables)
        assert ran_an_installed_copy(cluster.path("server3", cluster.private / "runs/lab"))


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


def other_python(version):
    python = shutil.which(f"python{version}")
    if not (python and output_of(python, "--version")):
        pytest.skip(f"needs python{version} on PATH")
    return python


@pytest.mark.skipif(not shutil.which("nvcc") or os.geteuid(), reason="needs CUDA 13 and root")
def test_bundle_installs_with_nccl_and_no_network_and_passes_the_selftest(tmp_path):
    env = Environment(tmp_path, other_python("3.12"))
    try:
        env.run("pip", "install", "--no-compile", *GPU_IMAGE.split())
        (tmp_path / "list").write_text(env.run("pip", "list", "--format=freeze"))
        wanted = ["--python=3.12", "--installed=list", "--extras=speech,translation,transformers"]
        env.run(sys.executable, "-m", "hvdtrain", "bundle", "bundle", *wanted)
        assert sum(file.stat().st_size for file in tmp_path.glob("bundle/**/*.*")) < 40e6

        env.variables["HVDTRAIN_CACHE"] = str(tmp_path / "cache")
        offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        assert "ready: MPI, Gloo, NCCL" in env.run(*offline, "sh", "bundle/install.sh", "--nccl")
        report = env.run(*offline, "bundle/venv/bin/hvdtrain", "selftest")
        assert "0 failed and 0 skipped" in report
    finally:
        shutil.rmtree(env.prefix)


def test_oldest_python_torch_and_transformers_pass_the_selftest_and_the_engines_tests(tmp_path):
    env = Environment(tmp_path, other_python("3.10"))
    ranges = re.findall(r"(torch|transformers|numpy)>=([\d.]+)", (ROOT / "setup.cfg").read_text())
    try:
        ours = f"{env.build_wheel()}[speech,translation,transformers,test]"
        env.run("pip", "install", "--no-compile", ours, "tensorboard", *map("==".join, ranges))
        env.run("hvdtrain", "setup")
        assert "0 failed and 0 skipped" in env.run("hvdtrain", "selftest")
        names = ("same_result", "step", "own_model", "huggingface", "export", "speech_models")
        files = [file for name in names for file in ROOT.glob(f"tests/**/test_{name}.py")]
        env.run("pytest", *files, *ROOT.glob("tests/test_released*.py"))
    finally:
        shutil.rmtree(env.prefix)
