"""Are the verdicts right, and do the predictions hold?"""

import json
from typing import Any

from benchmarks.measure import Bench
from benchmarks.workloads import overrides
from hvdtrain.monitor.timings import PHASES
from hvdtrain.text import table

# Each workload's steps, its hindered classes, and a link that is slow for it.
_CASES = {
    "resnet20": (24, "SlowResNet", "SlowImageFolder", 50),
    "gnmt_small": (14, "SlowGNMT", "SlowParallelText", 200),
    "mmi_small": (40, "SlowTdnnLstm", "SlowKaldiFolder", 100),
}


def verdicts(bench: Bench) -> Any:
    results = []
    for name, (steps, model, data, megabits) in _CASES.items():
        settings = overrides(name, bench.folder, steps)
        results.append(_case(bench, name, settings, "compute", []))
        slow_data = f"data.train._target_=benchmarks.models.{data}"
        results.append(_case(bench, name, [*settings, slow_data], "input", [1]))
        slow_rank = [f"model._target_=benchmarks.models.{model}", "batch.per_step=6"]
        results.append(_case(bench, name, [*settings, *slow_rank], "straggler", [1]))
        with bench.linked(megabits) as slow:
            results.append(_case(slow, name, settings, "network", [0, 1]))
    print(f"Right {sum(each['right'] for each in results)} times of {len(results)}")
    return results


def _case(bench: Bench, name: str, settings: list[str], verdict: str, ranks: list[int]) -> Any:
    summary = bench.train(*settings).summary
    found, timing, gain = summary["diagnosis"], summary["timing"], None
    if found["advice"]:
        advised = bench.train(*settings, *found["advice"]).summary
        gain = advised["speed"]["examples_per_second"] / summary["speed"]["examples_per_second"]
    gaps = [abs(sum(map(rank.get, PHASES)) / timing["seconds"] - 1) for rank in timing["ranks"]]
    right = (found["verdict"], found["ranks"]) == (verdict, ranks)
    print(f"{name}, {verdict}: {'right' if right else 'WRONG'}; phases off by {max(gaps):.1%}")
    print(f"  {found['text']}" + (f"\n  That advice gains {gain:.2f}" if gain else ""), flush=True)
    return {
        "workload": name,
        "wanted": verdict,
        **found,
        "right": right,
        "gain": gain,
        "gap": max(gaps),
    }


def forecast(bench: Bench) -> Any:
    """Three ranks on fewer cores would slow each other, so the MLP, which computes little."""
    rows = []
    cases = [
        ("mlp", "ring", (2, 3)),
        ("gnmt_small", "ring", (2,)),
        ("gnmt_small", "powersgd", (2,)),
    ]
    for workload, sync, counts in cases:
        name = f"{workload}, {sync}"
        settings = [*overrides(workload, bench.folder, 12), f"sync={sync}", "sync.warmup_steps=2"]
        alone = bench.train(*settings, "train.max_steps=30", ranks=None).folder
        for megabits in (1000, 200):
            asked = ["--measured", alone, "--link", f"{megabits}Mbit", "--json"]
            output = bench.run(["hvdtrain", "plan", *settings, *asked], None)
            plan = json.loads(output[output.index("{") :])
            predicted = {row["ranks"]: row["step_seconds"] for row in plan["predictions"]}
            with bench.linked(megabits) as slow:
                rows += [
                    [name, megabits, n, predicted[n], slow.train(*settings, ranks=n).per_step()]
                    for n in counts
                ]
    cells = [
        [
            *map(str, row[:3]),
            *(f"{1000 * s:.0f} ms" for s in row[3:]),
            f"{row[3] / row[4] - 1:+.0%}",
        ]
        for row in rows
    ]
    print(table([["workload", "Mbit/s", "hosts", "predicted", "measured", "error"], *cells]))
    return rows
