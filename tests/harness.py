"""Start real jobs, each with a timeout, and make sure that they leave no process behind."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from omegaconf import OmegaConf
from safetensors.torch import load_file

from hvdtrain.launch.command import literal

TESTS = Path(__file__).parent
BIN = Path(sys.executable).parent
MARK = "HVDTRAIN_TEST_JOB"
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
    """A command in the background. Its processes are known by a mark in their environment."""

    def __init__(self, command, cwd=TESTS, env=None, stdin=b""):
        self.mark = secrets.token_hex(8)
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, MARK: self.mark, **(env or {})}
        self._files = [tempfile.TemporaryFile() for _ in range(3)]  # noqa: SIM115
        self._files[0].write(stdin)
        self._files[0].seek(0)
        self.started = time.monotonic()
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=env,
            **dict(zip(("stdin", "stdout", "stderr"), self._files, strict=True)),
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

    def _read(self, number):
        return os.pread(self._files[number].fileno(), 2**26, 0).decode(errors="replace")

    @property
    def output(self):
        return self._read(1) + self._read(2)

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get(MARK) == self.mark
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def ranks(self):
        """Return the training processes by rank."""
        found = {}
        for process in self.processes():
            environ = process.info["environ"]
            rank = environ.get("OMPI_COMM_WORLD_RANK", environ.get("HOROVOD_RANK"))
            with contextlib.suppress(psutil.Error):
                if rank is not None and process.cmdline()[1:3] == ["-m", "hvdtrain"]:
                    found[int(rank)] = process
        return found

    def workers(self, rank):
        """Return a rank's loader workers: the children of its fork server."""
        return [worker for server in self.ranks()[rank].children() for worker in server.children()]

    def until(self, condition, timeout=120, running=True):
        """Wait for some text in the output, or for a function to return something true."""
        check = (lambda: condition in self.output) if isinstance(condition, str) else condition
        end = time.monotonic() + timeout
        while not (value := check()):
            ended = running and self.process.poll() is not None
            assert (not ended or check()) and time.monotonic() < end, self.output
            time.sleep(0.02)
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


def hvdtrain(*arguments, ranks=None, launcher="mpi", **options):
    return execute(command(*arguments, ranks=ranks, launcher=launcher), **options)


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
    """Return the arguments that choose a model and data set of toys.py."""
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
