"""How much sooner the ways of sending less reach the ring's score, on two hosts at 200 Mbit/s."""

import math
from typing import Any

from benchmarks.measure import Bench, Finished, spread
from benchmarks.peers import compare
from benchmarks.workloads import overrides

_MEGABITS = 200
# The least that DDP's hook allows.
_SHORT_WARM_UP = "sync.warmup_steps=2"
Curve = list[tuple[float, float]]


def fashion_mlp(bench: Bench) -> Any:
    """Every run crosses the link, and its time includes evaluations and saves."""
    settings = [*overrides("fashion_mlp", bench.folder, None), _SHORT_WARM_UP]
    with bench.linked(_MEGABITS) as slow:
        rounds = [
            {
                sync: _curve(slow.train(*settings, f"sync={sync}", f"seed={seed}"), "accuracy")
                for sync in ("ring", "powersgd", "local")
            }
            for seed in range(bench.repeats)
        ]
    return _report(rounds, tolerance=0.01)


def gnmt_small(bench: Bench) -> Any:
    """The ring would need the link for 40 minutes a round, and its scores do not depend on it.

    So it trains on one host, and is charged the time of a step over the link, and nothing else.
    """
    settings, rounds = overrides("gnmt_small", bench.folder, None), []
    for seed in range(bench.repeats):
        ring = bench.train(*settings, f"seed={seed}")
        with bench.linked(_MEGABITS) as slow:
            step = slow.train(*overrides("gnmt_small", bench.folder, 33)).per_step()
            low_rank = slow.train(*settings, f"seed={seed}", "sync=powersgd")
        charged = [(step * x["step"], x["val"]["bleu"]) for x in ring.lines if "val" in x]
        rounds.append({"ring": charged, "powersgd": _curve(low_rank, "bleu")})
        print(f"Seconds and BLEU: {rounds[-1]}", flush=True)
    return _report(rounds, tolerance=1)


def beside_ddp(bench: Bench) -> Any:
    """A step of sync=powersgd and of DDP's hook, at the same rank, after their warm-ups."""
    with bench.linked(_MEGABITS) as slow:
        steps, more = (
            {"fashion_mlp": 120, "gnmt_small": 12},
            ["sync=powersgd", _SHORT_WARM_UP],
        )
        return compare(slow, steps, ["hvdtrain", "ddp_powersgd"], more=more)


def _curve(run: Finished, metric: str) -> Curve:
    lines = run.lines
    return [(x["time"] - lines[0]["time"], x["val"][metric]) for x in lines if "val" in x]


def _report(rounds: list[dict[str, Curve]], tolerance: float) -> Any:
    """Each run is timed until its first score within `tolerance` of the ring's last."""

    def seconds(curves: dict[str, Curve], sync: str) -> float:
        goal = curves["ring"][-1][1] - tolerance
        return next((time for time, score in curves[sync] if score >= goal), math.inf)

    sooner = {}
    for sync in rounds[0]:
        sooner[sync] = [seconds(each, "ring") / seconds(each, sync) for each in rounds]
        print(
            f"{sync}: within {tolerance} of the ring's last score after "
            f"{spread([seconds(each, sync) for each in rounds], 1)} s, {spread(sooner[sync])} "
            f"times as soon; {spread([each[sync][-1][1] for each in rounds], 4)} at the end"
        )
    return {"curves": rounds, "sooner": sooner}
