"""Verdicts, the noise scale and predictions, from made-up timings and from real jobs."""

import json
import os
import sys

import numpy as np
import pytest
from harness import Job, command, hvdtrain, toy, train
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import UsageError
from hvdtrain.cli.arguments import load_config
from hvdtrain.config.schema import Config
from hvdtrain.config.sources import Sources
from hvdtrain.monitor.diagnosis import Diagnoser
from hvdtrain.monitor.forecast import Forecast, Load, bits_per_second
from hvdtrain.monitor.noise_scale import Estimate, NoiseScale
from hvdtrain.monitor.timings import PHASES, Column, Timings

PLACEMENTS = [
    {"host": f"server{2 + rank // 8}", "gpu": True, "cores": 7, "threads": 1, "loader_workers": 2}
    for rank in range(24)
]


def timings(data=0.01, compute=1.0, wire=0.05, decoding=1.0, microbatches=1):
    """Return 20 steps on 24 ranks, in which all wait for the last."""
    rows, result = np.zeros((24, len(Column))), Timings(24)
    rows[:, Column.DATA], rows[:, Column.BACKWARD] = data, compute
    rows[:, Column.EXCHANGE] = wire + rows.sum(1).max() - rows.sum(1)
    rows[:, Column.READING] = 2 * (rows[:, Column.DATA] + compute)
    rows[:, Column.DECODING] = decoding * rows[:, Column.READING]
    rows[:, Column.MICROBATCHES], rows[:, Column.BYTES] = microbatches, 1e8
    for _ in range(20):
        result.add(rows)
    return result


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ("train.shard=weights", "train.shard_within=host"),
        ("train.shard=weights train.shard_within=host", "batch.per_step=96"),
        ("train.shard=optimizer", "batch.per_step=96"),
    ],
)
def test_sharded_job_is_advised_only_what_works_with_it(overrides, advice):
    diagnose = Diagnoser(load_config(Sources(), overrides.split()), PLACEMENTS, 24)
    found = diagnose(timings(wire=1.0))
    assert (found.verdict, found.advice) == ("network", [advice])
    slow = diagnose(timings(compute=on([3], 2.0, 1.0)))
    assert ("batch.deal=speed" in slow.advice) == ("optimizer" in overrides)


@pytest.mark.parametrize(
    ("overrides", "wire", "advice"),
    [
        ("sync=ring", 1, "sync=fp16"),
        ("sync=ring", 5, "sync=powersgd"),
        ("sync=fp16", 1, "sync=powersgd"),
        ("sync=powersgd", 1, "sync.approximation_rank=8"),
        ("sync=powersgd sync.warmup_steps=1000", 1, "sync.warmup_steps=250"),
        ("sync=powersgd sync.warmup_steps=82", 1, "sync.approximation_rank=8"),
        ("sync=powersgd sync.approximation_rank=1", 1, "sync=local"),
    ],
)
def test_a_slow_link_gets_the_next_way_to_send_less(overrides, wire, advice):
    diagnose = Diagnoser(load_config(Sources(), overrides.split()), PLACEMENTS, 24)
    assert diagnose(timings(wire=wire), step=100).advice == [advice]


def on(ranks, there, elsewhere):
    return np.where(np.isin(np.arange(24), ranks), there, elsewhere)


HOST = list(range(8, 16))


@pytest.mark.launches
@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel keeps no count")
def test_job_that_shares_its_core_with_a_busy_program_says_so(tmp_path):
    pinned = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    settings = toy("pictures", "train.max_steps=100000", "data.val=null", f"run.dir={tmp_path}")
    with Job([*pinned, *command(*settings, "checkpoint.every_steps=100000")]) as job:
        job.until("step 1/")
        spin = [*pinned, sys.executable, "-c", "while True: pass"]
        with Job(spin):
            job.until("Too few CPU cores are free")
        assert "are free: rank 0" in job.output


def test_ranks_that_wait_for_a_core_are_named_and_not_called_healthy():
    diagnose, measured = Diagnoser(load_config(Sources(), []), PLACEMENTS, 24), timings()
    measured[Column.CORE_WAIT][:] = 0.1 * measured.seconds
    assert "healthy" in (before := diagnose(measured)).text
    assert diagnose(measured).has_the_cause_of(before)
    measured[Column.CORE_WAIT][HOST] = 0.5 * measured.seconds
    text = diagnose(measured).text
    assert "ranks 8-15 (server3) wait for one 50% of the time" in text and "healthy" not in text
    assert not diagnose(measured).has_the_cause_of(before)


@pytest.mark.parametrize(
    ("measured", "per_step", "verdict", "ranks", "words"),
    [
        (timings(), 24, "compute", [], "healthy"),
        (timings(compute=np.linspace(1, 1.15, 24)), 24, "compute", [], "healthy"),
        (timings(data=on(HOST, 1.6, 0)), 24, "input", HOST, "8-15 (server3) wait for data 60%"),
        (timings(data=on(HOST, 9, 0)), 24, "input", HOST, "loader.workers=6; each rank has 4 idle"),
        (
            timings(data=on([3], 9, 0), decoding=0.1),
            24,
            "input",
            [3],
            "disk. Try loader.workers=16",
        ),
        (
            timings(compute=on([17], 2, 1), microbatches=4),
            96,
            "straggler",
            [17],
            "17 (server4) takes 2.0",
        ),
        (
            timings(compute=on(HOST, 2, 1), microbatches=on(HOST, 2, 1)),
            32,
            "straggler",
            HOST,
            "per_step=48",
        ),
        (timings(wire=2), 24, "network", list(range(24)), "sync=fp16"),
        (timings(wire=1, compute=on([0], 3, 1)), 24, "straggler", [0], "batch.deal=speed"),
    ],
)
def test_the_verdict_names_the_cause_the_ranks_and_a_real_override(
    measured, per_step, verdict, ranks, words
):
    found = Diagnoser(Config(), PLACEMENTS, per_step)(measured)
    assert (found.verdict, found.ranks) == (verdict, ranks) and words in found.text
    assert all(override in found.text for override in found.advice)
    assert (load_config(Sources(), found.advice) != load_config(Sources(), [])) == (
        verdict != "compute"
    )


@given(st.lists(st.lists(st.floats(0, 9), min_size=8, max_size=8), min_size=1, max_size=5))
def test_phases_split_each_ranks_time_with_nothing_left(laps):
    result = Timings(len(laps))
    result.add(np.pad(laps, ((0, 0), (0, len(Column) - 8))))
    assert sum(result.phases().values()) == pytest.approx(np.sum(laps, 1))
    assert result.phases()["waiting"].min() == 0


@pytest.mark.parametrize("scale", [5, 300, np.inf])
def test_noise_scale_from_uneven_microbatches_or_a_bound_when_there_is_no_signal(scale):
    chance, estimator, counts = np.random.default_rng(0), NoiseScale(), np.array([10, 20, 40, 30])
    for _ in range(400):
        sums = chance.normal(counts[:, None] / scale**0.5, counts[:, None] ** 0.5, (4, 100))
        parts = list(zip(counts, np.square(sums).sum(1), strict=True))[:3]
        estimator.add(parts, 100, np.linalg.norm(sums.sum(0)) / 100, examples=100)
    estimate = estimator.estimate()
    if scale == np.inf:
        assert (
            estimate.at_least and estimate.examples > 1000 and "still pays" in estimate.advice(100)
        )
    else:
        assert estimate.examples == pytest.approx(scale, rel=0.2) and not estimate.at_least
        assert ("pays little" if scale == 5 else "still pays") in estimate.advice(100)


@pytest.mark.parametrize(("ranks", "mode"), [(2, "train.exact=false"), (None, "train.exact=true")])
@pytest.mark.slow
def test_a_job_finds_the_closed_form_noise_scale(tmp_path, ranks, mode):
    settings = toy(
        "centre", "optim.lr=0", "batch.size=8", "batch.per_step=4", "train.max_steps=800"
    )
    run = train(tmp_path, *settings, mode, ranks=ranks)
    print(run.summary["noise_scale"])
    # The trace of the covariance over the mean's squared length: 50 * 2² / 2².
    assert run.summary["noise_scale"]["examples"] == pytest.approx(50, rel=0.2)
    assert "gradient noise scale is about" in run.result.stdout


@pytest.mark.slow
def test_a_job_names_its_straggler_and_accounts_for_all_its_time(tmp_path):
    settings = toy("pictures", "model._target_=toys.Lagging", "batch.size=2", "batch.per_step=8")
    run = train(tmp_path, *settings, "train.max_steps=24", "log.every_steps=1", ranks=2)
    found, timing = run.summary["diagnosis"], run.summary["timing"]
    assert (found["verdict"], found["ranks"], found["advice"]) == (
        "straggler",
        [1],
        ["batch.deal=speed"],
    )
    assert found["text"] in run.result.stdout and timing["steps"] == 24
    for rank in timing["ranks"]:
        assert sum(map(rank.get, PHASES)) == pytest.approx(timing["seconds"], rel=0.05)
        assert rank["microbatches"] == 96 and rank["evaluation"] > 0 < rank["saving"]
    speed = next(line["speed"] for line in run.steps if "speed" in line)
    assert speed["examples_per_second"] == pytest.approx(16 * speed["steps_per_second"], rel=0.01)


def test_predictions_follow_the_ring():
    steady = {
        "steps": 10,
        "cost": 320,
        "data": 0,
        "compute": 3,
        "backward": 2,
        "optimizer": 0.1,
        "other": 0,
    }

    def seconds(ranks, link, *overrides, per_host=1, on_gpu=True, warm_up=False, **more):
        config, buckets = load_config(Sources(), list(overrides)), [Load(10**7, 10**5)] * 10
        forecast = Forecast(config, steady | more, lambda _: buckets, link, per_host, on_gpu)
        return forecast.step_seconds(ranks, 32, 32, warm_up)

    assert (
        seconds(1, 1e9)
        == pytest.approx(0.31)
        == pytest.approx(seconds(8, 1e9, per_host=8), abs=0.01)
    )
    wire = 1.5 * 0.8 / 0.956
    assert seconds(4, 1e9, "train.overlap=false") == pytest.approx(0.31 + wire, abs=0.01)
    assert seconds(4, 1e9) == pytest.approx(0.31 + wire - 0.18, abs=0.01)
    assert seconds(4, 1e9) + 0.01 < seconds(4, 1e9, on_gpu=False) < 0.31 + wire - 0.09
    assert seconds(4, 1e9, gradients_ready=[0.9] * 16) == pytest.approx(0.29 + wire, abs=0.01)
    # A ring of 4 hosts, where NCCL's is one of 32 ranks.
    by_host = [seconds(32, 1e9, "train.overlap=false", per_host=8, on_gpu=n) for n in (0, 1)]
    assert by_host == pytest.approx([0.33 + wire, 0.34 + wire * 31 / 24], abs=0.02)
    assert seconds(4, 1e9, "sync=powersgd") == pytest.approx(0.313, abs=0.003)
    assert seconds(4, 1e9, "sync=powersgd", warm_up=True) == seconds(4, 1e9)
    assert seconds(4, 1e9, "sync=fp16") == pytest.approx(0.31 + wire / 2 - 0.18, abs=0.01)
    assert seconds(4, 1e9, "sync=local") == pytest.approx(0.31 + wire / 16, abs=0.01)
    assert [bits_per_second(text) for text in ("200Mbit", "2.5G", "10 Gbit/s")] == [
        2e8,
        2.5e9,
        1e10,
    ]
    with pytest.raises(UsageError, match="not a link speed"):
        bits_per_second("100MB")


def test_a_run_measures_when_its_gradients_are_complete(tmp_path):
    settings = toy("pictures", "model._target_=toys.SlowInTheMiddle", "train.max_steps=8")
    ready = train(tmp_path, *settings, "data.val=null").summary["timing"]["steady"][
        "gradients_ready"
    ]
    # The last layer has 387 of the 555 weights, which is 11 sixteenths.
    assert [share > 0.5 for share in ready] == [False] * 11 + [True] * 5


def test_plan_tells_what_a_run_then_does_and_predicts_from_it(tmp_path):
    settings = toy("sentences", "batch.max_tokens=40", "batch.per_rank=2", "train.epochs=1")
    run = train(tmp_path, *settings, "log.every_steps=1")
    measured = ["--measured", tmp_path, "--link", "1Gbit"]
    plan = json.loads(hvdtrain("plan", *settings, *measured, "--json").stdout)
    assert plan["steps"] == run.summary["step"] and 0 < plan["padding"] < 0.3
    assert plan["lr"] == pytest.approx(max(line["lr"] for line in run.steps), rel=0.05)
    assert [row["ranks"] for row in plan["predictions"]] == [1, 2, 3, *(2**n for n in range(2, 11))]
    steady = run.summary["timing"]["steady"]
    assert plan["predictions"][0]["step_seconds"] == pytest.approx(
        steady["seconds"] / steady["steps"], rel=0.4
    )
    text = hvdtrain("plan", *settings, *measured, "cluster=three_servers").stdout
    assert "For 24 ranks" in text and "Global batch: 1,920 tokens" in text and "Prediction" in text
    hvdtrain("plan", *settings, "--measured", tmp_path).refused("--link")


@pytest.mark.parametrize(("scale", "step"), [(5000, 62), (200, 800)])
def test_a_scale_or_a_doubled_step_beyond_the_data_gets_no_advice(scale, step):
    advice = Estimate(scale, at_least=True).advice(step, data=1437)
    assert "of the 1,437 training examples. They are too few" in advice
