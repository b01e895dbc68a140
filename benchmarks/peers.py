"""hvdtrain and its peers, in turn, on the same models and microbatches."""

import contextlib
import itertools
import json
import random
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import ON_GPUS, Bench, spread
from benchmarks.workloads import STEPS, overrides
from hvdtrain.files import replace_file
from hvdtrain.text import byte_size, plural, table

CONTENDERS = [
    "hvdtrain",
    "horovod",
    "ddp",
    "lightning",
    "accelerate",
    "tuned_ddp",
    "ceiling",
    "lockstep",
    "exact",
]
WARM_UP_STEPS = 3


class Contender:
    """A job that sleeps until its turn. Short turns keep a drifting machine out of the ratios."""

    def __init__(self, bench: Bench, name: str, ranks: int, stack: contextlib.ExitStack) -> None:
        self._bench, self._ranks, self._turn = bench, ranks, 0
        self._orders = Path(tempfile.mkdtemp(dir=bench.folder))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        words = ["benchmarks.contenders", name, self._orders, port]
        self._job = stack.enter_context(bench.started(words, ranks))
        stack.callback(self._dismiss)
        self._answers()

    def time(self, workload: str, steps: int, more: Sequence[str] = ()) -> list[float]:
        return self.run([*overrides(workload, self._bench.folder, WARM_UP_STEPS + steps), *more])

    def run(self, settings: list[str]) -> list[float]:
        """Return the seconds a step and the peak memory, on the rank where they are most."""
        self._order(settings)
        return [max(map(float, column)) for column in zip(*self._answers(), strict=True)]

    def _order(self, settings: list[str]) -> None:
        self._turn += 1
        replace_file(self._orders / str(self._turn), json.dumps(settings))

    def _answers(self) -> list[tuple[str, str]]:
        pattern, deadline = rf"turn {self._turn}: (\S+) (\d+)\n", time.monotonic() + 1800
        while len(found := re.findall(pattern, self._job.output())) < self._ranks:
            assert time.monotonic() < deadline, self._job.output()
            time.sleep(0.2)
        return found

    def _dismiss(self) -> None:
        self._order([])
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._job.process.wait(20)


def compare(
    bench: Bench,
    steps: Mapping[str, int],
    contenders: Sequence[str],
    ranks: int = 2,
    more: Sequence[str] = (),
) -> Any:
    """Print and return each contender's time over hvdtrain's in the same round."""
    seconds: dict[str, dict[str, list[float]]] = {
        c: {name: [] for name in steps} for c in contenders
    }
    with contextlib.ExitStack() as stack:
        jobs = {name: Contender(bench, name, ranks, stack) for name in contenders}
        for repeat, (workload, count) in itertools.product(range(bench.repeats), steps.items()):
            for name in random.Random(f"{repeat} {workload}").sample(contenders, len(contenders)):
                seconds[name][workload].append(jobs[name].time(workload, count, more)[0])
    ours, ratios = seconds["hvdtrain"], {}
    rows = [["hvdtrain, ms", *(spread([1000 * s for s in ours[name]], 0) for name in steps), ""]]
    for contender in (each for each in contenders if each != "hvdtrain"):
        each = {
            n: [a / b for a, b in zip(seconds[contender][n], ours[n], strict=True)] for n in steps
        }
        each["geometric mean"] = list(
            map(statistics.geometric_mean, zip(*each.values(), strict=True))
        )
        ratios[contender] = each
        rows.append([contender, *map(spread, each.values())])
    print(
        f"A step's time over hvdtrain's, on {plural(ranks, 'rank')}: "
        f"median (least-most) of {bench.repeats}"
    )
    print(table([["", *steps, "geometric mean"], *rows]), flush=True)
    return {"seconds": seconds, "ratios": ratios}


def on_one_host(bench: Bench) -> Any:
    steps = {name: count * (10 if ON_GPUS else 1) for name, count in STEPS.items()}
    return compare(bench, steps, bench.contenders)


def uneven_ranks(bench: Bench) -> Any:
    settings = [
        *overrides("resnet20", bench.folder, 20),
        "model._target_=benchmarks.models.SlowResNet",
    ]
    settings += ["batch.size=16", "batch.per_step=12", "train.exact=true"]
    pairs = [
        [bench.train(*settings, f"batch.deal={deal}") for deal in ("even", "speed")]
        for _ in range(bench.repeats)
    ]
    gains = [even.per_step() / speed.per_step() for even, speed in pairs]
    same = len({run.summary["weights_sha256"] for pair in pairs for run in pair}) == 1
    print(f"One rank at half speed: batch.deal=speed gains {spread(gains)}; same weights: {same}")
    return {"gains": gains, "same_weights": same}


def memory(bench: Bench) -> Any:
    with contextlib.ExitStack() as stack:
        peaks = {
            n: Contender(bench, n, 2, stack).time("resnet34", 5)[1] for n in ("hvdtrain", "ddp")
        }
    print("Peak memory of a ResNet-34 rank:", *(f"{k} {byte_size(v)}" for k, v in peaks.items()))
    settings = ["train.max_steps=10000", "batch.size=4", "data.val=null", "optim.lr=0.002"]
    curve = [line["speed"]["memory"] for line in bench.train(*settings).lines if "speed" in line]
    early = curve[len(curve) // 10]
    print(f"Over 10,000 steps: {byte_size(early)} after a tenth, {byte_size(curve[-1])} at the end")
    return {"peaks": peaks, "early": early, "late": curve[-1]}
