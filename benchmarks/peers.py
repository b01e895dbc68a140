"""hvdtrain and its peers, in turn, on the same models and microbatches."""

import json
import re
import socket
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.measure import ON_GPUS, Bench, spread
from benchmarks.workloads import STEPS, overrides
from hvdtrain.text import byte_size, table

CONTENDERS = [
    "hvdtrain",
    "horovod",
    "ddp",
    "lightning",
    "accelerate",
    "tuned_ddp",
    "ceiling",
    "exact",
]
WARM_UP_STEPS = 3


def timed(bench: Bench, contender: str, steps: Mapping[str, int], ranks: int = 2) -> dict[str, Any]:
    """Return each workload's seconds a step and peak memory, on the rank where they are most."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    jobs = {name: overrides(name, bench.folder, WARM_UP_STEPS + n) for name, n in steps.items()}
    (order := bench.folder / "order.json").write_text(json.dumps({"port": port, "jobs": jobs}))
    output = bench.run(["benchmarks.contenders", contender, order], ranks)
    found = re.findall(r"timed (\w+) (\S+) (\d+)", output)
    return {
        name: [max(float(row[column]) for row in found if row[0] == name) for column in (1, 2)]
        for name in steps
    }


def compare(
    bench: Bench, steps: Mapping[str, int], contenders: Sequence[str], ranks: int = 2
) -> Any:
    """Print and return each contender's time over hvdtrain's in the same round."""
    seconds: dict[str, dict[str, list[float]]] = {
        c: {name: [] for name in steps} for c in contenders
    }
    for repeat in range(bench.repeats):
        for contender in contenders[:: -1 if repeat % 2 else 1]:
            for name, (time, _) in timed(bench, contender, steps, ranks).items():
                seconds[contender][name].append(time)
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
        f"A step's time over hvdtrain's, on {ranks} ranks: median (least-most) of {bench.repeats}"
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
    peaks = {
        name: timed(bench, name, {"resnet34": 10})["resnet34"][1] for name in ("hvdtrain", "ddp")
    }
    print("Peak memory of a ResNet-34 rank:", *(f"{k} {byte_size(v)}" for k, v in peaks.items()))
    settings = ["train.max_steps=10000", "batch.size=4", "data.val=null", "optim.lr=0.002"]
    curve = [line["speed"]["memory"] for line in bench.train(*settings).lines if "speed" in line]
    early = curve[len(curve) // 10]
    print(f"Over 10,000 steps: {byte_size(early)} after a tenth, {byte_size(curve[-1])} at the end")
    return {"peaks": peaks, "early": early, "late": curve[-1]}
