"""Slow links between test hosts."""

from typing import Any

from benchmarks.measure import Bench, spread
from benchmarks.peers import compare
from benchmarks.workloads import MLP, STEPS, overrides


def peers_at(bench: Bench, megabits: int) -> Any:
    steps = {name: max(2, count // (2 if megabits >= 1000 else 4)) for name, count in STEPS.items()}
    with bench.linked(megabits) as slow:
        return compare(slow, steps, [name for name in bench.contenders if name != "exact"])


def wire(bench: Bench) -> Any:
    """Three hosts at 1 Gbit/s. Without overlap, the wait for the sums is the whole exchange."""
    settings = [*overrides("mlp", bench.folder, 20), "train.overlap=false"]
    with bench.linked(1000) as slow:
        runs = [slow.train(*settings, ranks=3) for _ in range(bench.repeats)]
        limit = runs[0].summary["speed"]["bytes_sent"] * 8 / 1e9
        ratios = [(run.per_step("communication") + run.per_step("data")) / limit for run in runs]
        print(f"The exchange takes {spread(ratios, 3)} times the wire's {1000 * limit:.0f} ms")
        return {
            "over_wire": ratios,
            **compare(slow, {"mlp": 12}, ["hvdtrain", "horovod", "ddp"], 3),
        }


def local_steps(bench: Bench) -> Any:
    """An MLP of 3.3 MB on Fashion-MNIST, on two hosts at 200 Mbit/s."""
    settings = [
        *MLP,
        f"data.root={bench.folder}/fashion-mnist",
        "model.width=1024",
        "optim.lr=0.01",
    ]
    settings += ["data.train.augment=false", "train.epochs=4", "log.every_steps=1"]
    results = []
    with bench.linked(200) as slow:
        for seed in range(bench.repeats):
            curves = {}
            for sync in ("ring", "local"):
                lines = slow.train(*settings, f"sync={sync}", f"seed={seed}").lines
                curves[sync] = [
                    (x["time"] - lines[0]["time"], x["val"]["accuracy"])
                    for x in lines
                    if "val" in x
                ]
            seconds, score = curves["ring"][-1]
            reached = next((time for time, s in curves["local"] if s >= score - 0.01), None)
            when = (
                f"within a point after {reached:.0f} s ({reached / seconds:.2f})"
                if reached
                else "never near"
            )
            print(
                f"ring: {score:.2%} in {seconds:.0f} s; local: {when}, "
                f"{curves['local'][-1][1]:.2%} at the end"
            )
            results.append({**curves, "share": reached and reached / seconds})
    return results
