"""Start jobs, on this host or on the test cluster, and summarise repeats."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from tests.testbed import HEAD, Cluster

ROOT = Path(__file__).resolve().parents[1]
# With one GPU, two ranks cannot each have their own.
ON_GPUS = torch.cuda.device_count() > 1
QUIET = ["cluster.threads=1", f"checkpoint.every_steps={10**9}"]


@dataclass(frozen=True)
class Bench:
    """`folder` holds the data and the runs. On a `cluster`, ranks fill its hosts in turn,
    unless all are on one `host`.
    """

    folder: Path
    repeats: int
    contenders: Sequence[str]
    cluster: Any = None
    on_gpus: bool = ON_GPUS
    host: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    ranks_per_host: int = 1
    data: Path = Path(os.getenv("HVDTRAIN_SAMPLE_DATA", ROOT.parent / "shared/data"))

    @contextlib.contextmanager
    def linked(self, megabits: int | None) -> Iterator["Bench"]:
        with Cluster() as cluster:
            for host in cluster.servers:
                cluster.limit(host, megabits)
            yield replace(self, cluster=cluster)

    def run(self, words: Sequence[object], ranks: int | None = 2) -> str:
        with self.started(words, ranks) as job:
            job.process.wait(1800)
            return job.output()

    @contextlib.contextmanager
    def started(self, words: Sequence[object], ranks: int | None = 2) -> Iterator["Started"]:
        """Start `python -m WORDS`, under horovodrun unless `ranks` is None."""
        command, hosts = [sys.executable, "-m", *words], self.cluster and self.cluster.servers
        if ranks:
            slots = self.ranks_per_host
            places = (
                ["-H", ",".join(f"{h}:{slots}" for h in hosts[: ranks // slots])] if hosts else []
            )
            command = ["horovodrun", "-np", ranks, *([] if self.host else places), *command]
        if hosts:
            command = self.cluster.command(command, self.host or HEAD, ROOT)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {
            "PATH": path,
            "OMP_NUM_THREADS": "1",
            "MASTER_ADDR": hosts[0] if hosts else "127.0.0.1",
        }
        # Test hosts share this machine's GPUs, and would all take the first.
        env |= {} if self.on_gpus and not hosts else {"CUDA_VISIBLE_DEVICES": ""}
        with (
            tempfile.NamedTemporaryFile(dir=self.folder) as log,
            subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **env, **self.env},
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            ) as process,
        ):
            try:
                yield Started(process, Path(log.name))
            finally:
                process.terminate()

    def train(self, *overrides: str, ranks: int | None = 2) -> "Finished":
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        device = ["cluster.device=cpu"] * bool(self.cluster or not self.on_gpus)
        self.run(["hvdtrain", *QUIET, *device, *overrides, f"run.dir={folder}"], ranks)
        return Finished(folder)


@dataclass(frozen=True)
class Started:
    process: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        """Return what the job has written, or end the benchmark if it has failed."""
        text = self.log.read_text(errors="replace")
        if self.process.poll():
            sys.exit(f"{self.process.args} failed:\n{text}")
        return text


@dataclass(frozen=True)
class Finished:
    folder: Path

    @property
    def summary(self) -> Any:
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def lines(self) -> list[Any]:
        return list(map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines()))

    @property
    def weight_bytes(self) -> int:
        file = max(self.folder.glob("checkpoints/step-*/model.safetensors"))
        return sum(each.nbytes for each in load_file(file).values())

    def per_step(self, phase: str = "seconds") -> float:
        steady = self.summary["timing"]["steady"]
        return steady[phase] / steady["steps"]


def spread(values: Sequence[float], digits: int = 2) -> str:
    """Return the median, with the least and the most."""
    middle, least, most = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({least}-{most})" if len(values) > 1 else middle
