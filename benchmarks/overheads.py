"""What the engine, its timing, saving and the watchdog cost a running job."""

import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hvdtrain
from benchmarks.measure import Bench, spread
from hvdtrain.activity import phase
from hvdtrain.config.schema import Config
from hvdtrain.data.plan import Microbatch, Position, Step
from hvdtrain.distributed.world import World
from hvdtrain.monitor.clock import Clock
from hvdtrain.monitor.diagnosis import Diagnoser
from hvdtrain.monitor.meter import Measured, Meter

SAVE_EVERY, SAVES = 400, 4
_UNUSED = ["~model.depth", "~data.train.split", "cluster.threads=1"]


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


def ballast_job(folder: str, megabytes: int, *overrides: str) -> list[object]:
    model = ["model._target_=benchmarks.overheads.Ballast", f"model.megabytes={megabytes}"]
    data = ["data.train._target_=benchmarks.overheads.Numbers", "data.val=null"]
    return ["hvdtrain", *model, *data, *_UNUSED, f"run.dir={folder}", *overrides]


class Tiny(hvdtrain.Task):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(10)))

    def loss(self, batch: Any) -> tuple[torch.Tensor, int]:
        return self.layers(batch.float()[:, None]).square().sum(), len(batch)


def engine(bench: Bench) -> Any:
    """Compare a step of almost no work, on one rank, with a plain loop's."""
    steps = 3000
    settings = [
        "model._target_=benchmarks.overheads.Tiny",
        "batch.size=8",
        "data.val=null",
        *_UNUSED,
    ]
    settings += ["data.train._target_=benchmarks.overheads.Numbers", f"train.max_steps={steps}"]
    torch.set_num_threads(1)
    extra = []
    for _ in range(bench.repeats):
        task, loader = Tiny(), torch.utils.data.DataLoader(Numbers(), 8)  # type: ignore[arg-type]
        optimizer = torch.optim.SGD(task.parameters(), 0.01, 0.9, fused=True)
        start = time.perf_counter()
        for batch in itertools.islice(loader, steps):
            optimizer.zero_grad()
            loss, count = task.loss(batch)
            (loss / count).backward()
            optimizer.step()
        plain = (time.perf_counter() - start) / steps
        extra.append(
            1000 * (bench.train(*settings, "cluster.device=cpu", ranks=None).per_step() - plain)
        )
    timing = _timing_milliseconds(steps)
    print(f"The engine's own work: {spread(extra)} ms a step, of which timing is {timing:.3f} ms")
    paired = 1000 * (bench.train(*settings, "cluster.device=cpu").per_step() - plain)
    print(f"On 2 ranks, with Horovod's latency: {paired:.2f} ms")
    return {"engine_ms": extra, "two_ranks_ms": paired, "timing_ms": timing}


def _timing_milliseconds(steps: int) -> float:
    """Return what the clock and the meter cost rank 0 in a step."""
    clock, step = Clock(torch.device("cpu"), World()), Step([Microbatch(0, 0, [0])], Position(1))
    meter = Meter(Diagnoser(Config(), [{"host": "here"}], 1), "tokens")
    clock.start()
    start = time.perf_counter()
    for _ in range(steps):
        for timer in ("data", "forward", "backward", "exchange", "data", "optimizer", "optimizer"):
            with phase("a phase", timer):
                pass
        clock.count_microbatch(0, 0)
        clock.end_step()
        meter.add(Measured(step, 1, 1, 1, np.array([clock.last]), []))
        meter.for_line()
    clock.stop()
    return 1000 * (time.perf_counter() - start) / steps


def saving(bench: Bench) -> Any:
    """Compare the time that training loses to a save with the time until the save is on disk."""
    rules = [f"checkpoint.every_steps={SAVE_EVERY}", "checkpoint.keep_last=9", "log.every_steps=1"]
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        bench.run(
            ballast_job(folder, 1000, *rules, f"train.max_steps={SAVE_EVERY * (SAVES + 1) - 1}"),
            None,
        )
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
    return {"writing": written, "lost": held}


def watchdog(bench: Bench) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        output = bench.run(ballast_job(folder, 0, "train.max_steps=2000"))
    shares = [float(line.split()[-1]) for line in output.splitlines() if "watchdog " in line]
    print(f"The watchdog's thread, 2 ranks: at most {max(shares):.3%} of the training time")
    return shares
