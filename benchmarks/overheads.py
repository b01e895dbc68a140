"""What saving and the watchdog cost a running job."""

import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch

import hvdtrain
from benchmarks.measure import run, spread

SAVE_EVERY, SAVES = 400, 4


class Numbers:
    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> float:
        return 1.0


class Ballast(hvdtrain.Task):
    """Short steps, and `megabytes` of frozen weights for the checkpoints."""

    def __init__(self, megabytes: int) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1024, 1024)
        frozen = (torch.randn(250_000 * 10) for _ in range(megabytes // 10))
        self.frozen = torch.nn.ParameterList(frozen).requires_grad_(False)
        self.marks: list[tuple[float, float]] = []

    def loss(self, batch: Any) -> tuple[torch.Tensor, int]:
        self.marks.append(
            (time.monotonic(), _watchdog_seconds() if len(self.marks) % 999 == 0 else 0)
        )
        if len(self.marks) == 1999:
            (start, before), (end, after) = self.marks[0], self.marks[-1]
            sys.stdout.write(f"watchdog {(after - before) / (end - start)}\n")
        return self.layer(torch.ones(256, 1024)).square().sum() * 1e-6, len(batch)


def _watchdog_seconds() -> float:
    (thread,) = (each for each in threading.enumerate() if each.name == "watchdog")
    assert thread.ident
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def _job(folder: str, megabytes: int, *overrides: str) -> list[object]:
    model = ["model._target_=benchmarks.overheads.Ballast", f"model.megabytes={megabytes}"]
    data = ["data.train._target_=benchmarks.overheads.Numbers", "data.val=null"]
    unused = ["~model.depth", "~data.train.split", "cluster.threads=1", f"run.dir={folder}"]
    return [sys.executable, "-m", "hvdtrain", *model, *data, *unused, *overrides]


def saving() -> None:
    """Compare the time that training loses to a save with the time until the save is on disk."""
    rules = [f"checkpoint.every_steps={SAVE_EVERY}", "checkpoint.keep_last=9", "log.every_steps=1"]
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        run(_job(folder, 1000, *rules, f"train.max_steps={SAVE_EVERY * (SAVES + 1) - 1}"))
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        ends = [0.0, *(json.loads(line)["time"] for line in lines)]
        saves = range(SAVE_EVERY, SAVE_EVERY * SAVES + 1, SAVE_EVERY)
        # Renaming the finished folder into place is what last changed its status.
        landed = [Path(folder, f"checkpoints/step-{step:08d}").stat().st_ctime for step in saves]
    usual = statistics.mean(b - a for a, b in itertools.pairwise(ends[50:SAVE_EVERY]))
    held, written = [], []
    for step, when in zip(saves, landed, strict=True):
        after = next(n for n in range(step + 1, len(ends)) if ends[n] >= when)
        held.append(ends[after] - ends[step] - usual * (after - step))
        written.append(when - ends[step])
    print("A checkpoint of 1 GB, 1 rank; median (least to most)")
    print(f"  writing takes     {spread(written)} s")
    print(f"  training loses    {spread(held)} s")
    print(f"  share             {spread([a / b for a, b in zip(held, written, strict=True)])}")


def watchdog() -> None:
    with tempfile.TemporaryDirectory() as folder:
        output = run(["horovodrun", "-np", 2, *_job(folder, 0, "train.max_steps=2000")])
    shares = [float(line.split()[-1]) for line in output.splitlines() if "watchdog " in line]
    print(f"The watchdog's thread, 2 ranks: at most {max(shares):.3%} of the training time")
