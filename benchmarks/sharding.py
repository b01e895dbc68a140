"""train.shard: its speed beside torch's own sharding, and its memory beside what `plan` says."""

import contextlib
import json
import random
import re
import tempfile
from dataclasses import replace
from typing import Any

from benchmarks.measure import QUIET, Bench, spread
from benchmarks.peers import Contender
from benchmarks.workloads import TRANSFORMER_PARAMETERS, overrides
from hvdtrain.config.schema.train import SHARD_LEVELS
from hvdtrain.text import table

# Every tensor gets pages of its own, or glibc's heap would hide what is saved.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "131072"}
# Each of ours, and what it is set against.
_PAIRS = [("optimizer", "hvdtrain"), ("optimizer", "zero"), ("weights", "fsdp2")]
_STEPS = 6


def speed(bench: Bench) -> Any:
    bench, names = replace(bench, env=ALLOCATOR), sorted({name for p in _PAIRS for name in p})
    seconds: dict[str, list[float]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        jobs = {name: Contender(bench, name, 2, stack) for name in names}
        idle = {name: job.time("tiny_transformer", 2)[1] for name, job in jobs.items()}
        peaks = {}
        for repeat in range(bench.repeats):
            for name in random.Random(repeat).sample(names, len(names)):
                each, peak = jobs[name].time("transformer", _STEPS)
                seconds[name].append(each)
                peaks.setdefault(name, peak)
    rows = [
        [
            name,
            spread(seconds[name]),
            f"{_per_parameter(peaks[name] - idle[name])}",
            f"{peaks[name] / 1e6:,.0f}",
        ]
        for name in names
    ]
    print(table([["2 ranks", "seconds a step", "bytes a parameter", "peak MB"], *rows]))
    ratios = {}
    for ours, other in _PAIRS:
        ratios[f"{ours}/{other}"] = each = [
            b / a for a, b in zip(seconds[ours], seconds[other], strict=True)
        ]
        print(f"{ours} runs at {spread(each)} times the speed of {other}", flush=True)
    return {"seconds": seconds, "ratios": ratios, "peaks": peaks, "idle": idle}


def memory(bench: Bench) -> Any:
    """Each rank's peak above its peak with a tiny model, over a start, a save and a resume."""
    bench, found, rows = replace(bench, env=ALLOCATOR), {}, []
    words = ["hvdtrain", "plan", "--json", "--ranks", 4, *overrides("transformer", bench.folder, 4)]
    printed = bench.run(words, None)
    planned = json.loads(printed[printed.index("{") :])["memory"]["levels"]
    for level in SHARD_LEVELS:
        idle, peaks = (_peaks(bench, name, level) for name in ("tiny_transformer", "transformer"))
        found[level] = above = [peak - least for peak, least in zip(peaks, idle, strict=True)]
        sizes = [above[0], max(above[1:]), planned[level]["peak"]]
        rows.append([level, *map(_per_parameter, sizes)])
    print(
        table([["bytes a parameter, 4 ranks", "rank 0", "the others", "plan"], *rows]), flush=True
    )
    return {"measured": found, "planned": planned}


def _peaks(bench: Bench, workload: str, level: str) -> list[int]:
    peaks = [0] * 4
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        words = ["hvdtrain", *QUIET, *overrides(workload, bench.folder, 4), f"run.dir={folder}"]
        words += [f"train.shard={level}", "hooks.peak._target_=tests.transformer.PeakMemory"]
        for pause in (["train.stop_after=2"], []):
            for rank, peak in re.findall(r"peak of rank (\d+): (\d+)", bench.run(words + pause, 4)):
                peaks[int(rank)] = max(peaks[int(rank)], int(peak))
    return peaks


def _per_parameter(size: float) -> str:
    return f"{size / TRANSFORMER_PARAMETERS:.1f}"
