"""Slow links between test hosts."""

from dataclasses import replace
from typing import Any

from benchmarks.measure import Bench, spread
from benchmarks.peers import compare
from benchmarks.workloads import STEPS, overrides
from hvdtrain.text import plural


def peers_at(bench: Bench, megabits: int) -> Any:
    steps = {name: max(2, count // (2 if megabits >= 1000 else 4)) for name, count in STEPS.items()}
    contenders = [name for name in bench.contenders if name not in ("exact", "lockstep")]
    with bench.linked(megabits) as slow:
        return compare(slow, steps, contenders)


def wire(bench: Bench) -> Any:
    """Three hosts at 1 Gbit/s. Without overlap, the wait for the sums is the whole exchange."""
    settings, results = [*overrides("mlp", bench.folder, 20), "train.overlap=false"], {}
    with bench.linked(1000) as slow:
        for each in (1, 2):
            hosts = replace(slow, ranks_per_host=each)
            runs = [hosts.train(*settings, ranks=3 * each) for _ in range(bench.repeats)]
            gradients = runs[0].weight_bytes
            # Each host of a ring sends two thirds of them twice.
            limit = 4 / 3 * gradients * 8 / 1e9
            ratios = [
                (run.per_step("communication") + run.per_step("data")) / limit for run in runs
            ]
            print(
                f"With {plural(each, 'rank')} a host, the exchange takes {spread(ratios, 3)} times "
                f"the wire's {1000 * limit:.0f} ms",
                flush=True,
            )
            results[f"over_wire_{each}"] = ratios
        return results | compare(slow, {"mlp": 12}, ["hvdtrain", "horovod", "ddp"], 3)
