"""Run hvdtrain as a user would, in the quickest way that is still real.

Most of a small job's time is its start. So a command for one rank runs in the test's own process,
and one for two or three goes to a job that stays alive. Whatever needs processes of its own gets
them, with a timeout and a check that none is left, and its test is marked `launches`.
"""

import contextlib
import io
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

from hvdtrain.files import cache_folder
from hvdtrain.launch.command import literal

TESTS = Path(__file__).parent
BIN = Path(sys.executable).parent
SITE = TESTS / "site"
MARK = "HVDTRAIN_TEST_JOB"
# For a job that needs torch as it is; see site/sitecustomize.py.
PLAIN_TORCH = {"QUICK_START": ""}
# Kept jobs load torch as this process did: in part under `make check`, and otherwise whole.
OWN_TORCH = {"QUICK_START": os.environ.get("QUICK_START", "")}
LAUNCHERS = {
    "mpi": ["horovodrun", "-np"],
    "gloo": ["horovodrun", "--gloo", "-np"],
    "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np"],
}


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    seconds: float

    @property
    def output(self):
        return self.stdout + self.stderr

    def refused(self, *phrases, status=2):
        """Check for one error, with no traceback, that holds every phrase."""
        assert self.status == status, self.output
        # Open MPI's own notices have indented ones.
        assert len(re.findall(r"(?<!  )\bError: ", self.output)) == 1, self.output
        assert "Traceback" not in self.output, self.output
        for phrase in phrases:
            assert phrase in self.output, self.output


class Job:
    """A command in the background. Its processes are known by a mark in their environment.

    With `terminal`, its input is a terminal of its own, at which the test can `type`.
    """

    def __init__(self, command, cwd=TESTS, env=None, stdin=b"", kept=False, terminal=False):
        assert kept or not quick, "Mark this test with pytest.mark.launches."
        self.mark = secrets.token_hex(8)
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, MARK: self.mark, **(env or {})}
        if env.get("QUICK_START"):
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(SITE)]))
        self._files = [tempfile.TemporaryFile() for _ in range(3)]  # noqa: SIM115
        self._files[0].write(stdin)
        self._files[0].seek(0)
        if terminal:
            self._files[0].close()
            keyboard, self._files[0] = (open(end, "r+b", 0) for end in os.openpty())  # noqa: SIM115
            self._files.append(keyboard)
            # A session's leader takes the first terminal that it opens as its own.
            command = ["sh", "-c", 'exec "$@" <"$0"', os.ttyname(self._files[0].fileno()), *command]
        self.started = time.monotonic()
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=env,
            **dict(zip(("stdin", "stdout", "stderr"), self._files[:3], strict=True)),
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        for file in self._files:
            file.close()

    def type(self, text):
        self._files[3].write(text.encode())

    def _read(self, number):
        file = self._files[number].fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    @property
    def output(self):
        return self._read(1) + self._read(2)

    def processes(self):
        found, mark = [], f"{MARK}={self.mark}".encode()
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if mark in Path(f"/proc/{pid}/environ").read_bytes():  # a zombie has none
                    found.append(psutil.Process(pid))
        return found

    def ranks(self):
        """Return the training processes by rank."""
        found = {}
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                environ = process.environ()
                rank = environ.get("OMPI_COMM_WORLD_RANK", environ.get("HOROVOD_RANK"))
                if rank is not None and process.cmdline()[1:3] == ["-m", "hvdtrain"]:
                    found[int(rank)] = process
        return found

    def workers(self, rank):
        """Return a rank's loader workers, which its fork server starts. The training's are last."""
        found = [worker for server in self.ranks()[rank].children() for worker in server.children()]
        return sorted(found, key=lambda worker: (worker.create_time(), worker.pid))

    def until(self, condition, timeout=120, running=True):
        """Wait for some text in the output, or for a function to return something true."""
        check = (lambda: condition in self.output) if isinstance(condition, str) else condition
        end = time.monotonic() + timeout
        while not (value := check()):
            ended = running and self.process.poll() is not None
            assert (not ended or check()) and time.monotonic() < end, self.output
            time.sleep(0.05)
        return value

    def wait(self, timeout=180):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Still running after {timeout} s:\n{self.output}") from None
        seconds, end = time.monotonic() - self.started, time.monotonic() + 15
        while left := self.processes():
            assert time.monotonic() < end, f"Left behind: {left}\n{self.output}"
            time.sleep(0.1)
        return Result(self.process.returncode, self._read(1), self._read(2), seconds)


# Text that a shell, Slurm, mpirun or Hydra might take for more than text.
AWKWARD = """a b  "c" 'd' [e,f] $HOME $(id) `id` ${g} \\h; * é : #i"""
AWKWARD_OVERRIDES = ["model._target_=toys.Echo", literal("model.text", AWKWARD)]


def command(*arguments, ranks=None, launcher="mpi"):
    """Return `python -m hvdtrain ...`, under a launcher if `ranks` is given."""
    prefix = [*LAUNCHERS[launcher], ranks] if ranks else []
    return [*prefix, sys.executable, "-m", "hvdtrain", *arguments]


def execute(words, timeout=180, **options):
    with Job(words, **options) as job:
        return job.wait(timeout)


def launch(*arguments, ranks=None, launcher="mpi", **options):
    return execute(command(*arguments, ranks=ranks, launcher=launcher), **options)


def hvdtrain(*arguments, ranks=None, **options):
    """Run a command. A `launcher`, a `cwd`, an `env` or a GPU makes it a launch of its own."""
    on_gpu = "STANDIN_GPUS" in os.environ or os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    if options or on_gpu or ranks not in (None, 2, 3):
        return launch(*arguments, ranks=ranks, **options)
    return kept_job(ranks).run(arguments) if ranks else in_process(arguments)


def in_process(arguments):
    from hvdtrain.cli import main

    stdout, stderr = streams = [io.TextIOWrapper(io.BytesIO(), "utf-8") for _ in range(2)]
    words, started = list(map(str, arguments)), time.monotonic()
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
        patch.chdir(TESTS)
        patch.setattr(sys, "argv", ["hvdtrain", *words])
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        try:
            status = main(words)
        except SystemExit as leaving:  # argparse's --help
            status = leaving.code
        finally:
            torch.set_num_threads(1)
    texts = [stream.detach().getvalue().decode(errors="replace") for stream in streams]
    return Result(status, *texts, time.monotonic() - started)


class KeptJob:
    """A job under the real horovodrun. A fault that is one rank's alone ends it, as any job."""

    def __init__(self, ranks):
        self._ranks, self._folder = ranks, tempfile.TemporaryDirectory(prefix="hvdtrain-")
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(address := f"{self._folder.name}/socket")
        self._server.listen(ranks)
        self._server.settimeout(120)
        words = [*LAUNCHERS["mpi"], ranks, sys.executable, "kept_rank.py", address]
        self._job, self._connections = Job(words, env=OWN_TORCH, kept=True), []

    def run(self, arguments, main="hvdtrain.cli.main", timeout=180):
        """Call `main(arguments)` on every rank."""
        files = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for file in files:
            file.write_bytes(b"")
        request = {"main": main, "arguments": list(map(str, arguments))}
        request |= {"output": list(map(str, files)), "cache": str(cache_folder())}
        started = time.monotonic()
        try:
            status = self._status(json.dumps(request), timeout)
        except BaseException:
            self.close(at_once=True)
            raise
        texts = [file.read_text(errors="replace") for file in files]
        if status is None:
            status = self.close().status
        return Result(status, *texts, time.monotonic() - started)

    def _status(self, request, timeout):
        while len(self._connections) < self._ranks:
            self._connections.append(self._server.accept()[0])
        for connection in self._connections:
            connection.settimeout(timeout)
            connection.sendall(f"{request}\n".encode())
        answers = [connection.recv(100) for connection in self._connections]
        if not all(answers):
            return None
        (status,) = set(map(int, answers))
        return status

    def close(self, at_once=False):
        del kept_jobs[self._ranks]
        at_once |= not self._connections  # it has had no command, and may still be starting
        for each in (*self._connections, self._server):
            each.close()
        with self._folder, self._job:
            return None if at_once else self._job.wait(60)


kept_jobs = {}


def kept_job(ranks):
    if ranks not in kept_jobs:
        kept_jobs[ranks] = KeptJob(ranks)
    return kept_jobs[ranks]


# Whether the running test is one of `make check`'s. conftest.py sets it.
quick = False


def planted(folder, file, old, new):
    """Copy the product with one fault in it. Returns the variables that make a job use the copy."""
    for name in ("hvdtrain", "conf"):
        shutil.copytree(TESTS.parent / name, folder / name)
    source = folder / "hvdtrain" / file
    assert source.read_text().count(old) == 1, f"{file} has changed, so the fault must too"
    source.write_text(source.read_text().replace(old, new))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def events(run, tag):
    """Return the steps of a TensorBoard tag, as written: a reader would hide repeats."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = sorted(run.path.glob("tensorboard/*"))
    written = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return [event.step for event in written if any(v.tag == tag for v in event.summary.value)]


def toy(name, *overrides):
    """Return the arguments that choose a model and dataset of toys.py."""
    return ["--config-dir", TESTS / "conf", f"model={name}", f"data={name}", *overrides]


# Endless, with loader workers, and slow enough to be signalled in a step or in an evaluation.
DAWDLING = toy("pictures", "model._target_=toys.Dawdling", "train.epochs=100000", "batch.size=2")
DAWDLING += ["loader.workers=2", "batch.per_rank=4", "cluster.threads=1"]
DAWDLING += ["checkpoint.every_steps=100000", "checkpoint.keep_best=0", "data.val.count=80"]


@dataclass
class Run:
    path: Path
    result: Result | None = None

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def config(self):
        return OmegaConf.load(self.path / "config.yaml")

    @property
    def sha(self):
        return self.summary["weights_sha256"]

    @property
    def lines(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def steps(self):
        return [line for line in self.lines if "loss" in line]

    @property
    def checkpoints(self):
        return sorted(self.path.glob("checkpoints/step-????????"))

    @property
    def weights(self):
        return load_file(self.checkpoints[-1] / "model.safetensors")


def train(folder, *arguments, **options):
    """Run a job that must succeed."""
    result = hvdtrain("cluster.threads=1", *arguments, f"run.dir={folder}", **options)
    assert result.status == 0, result.output
    return Run(Path(folder), result)


def traced(folder):
    """Return what toys.py noted of each training microbatch, from all processes, by step."""
    lines = [
        line for file in Path(folder).glob("*.jsonl") for line in file.read_text().splitlines()
    ]
    return sorted(map(json.loads, lines), key=lambda entry: entry["step"])
