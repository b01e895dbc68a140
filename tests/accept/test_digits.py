"""The small speech recipes learn the Free Spoken Digit Dataset."""

import statistics
import sys

import pytest
from harness import TESTS, execute, train

pytestmark = [pytest.mark.accept, pytest.mark.timeout(3600), pytest.mark.usefixtures("cache")]
EXPERIMENTS = ["las_small", "mmi_small"]


@pytest.fixture(scope="module")
def digits(shared, tmp_path_factory):
    recordings, out = shared("speech/fsdd.tar.gz") / "fsdd/recordings", tmp_path_factory.mktemp("d")
    assert (
        execute(
            [sys.executable, TESTS.parent / "examples/digits/prepare.py", recordings, out]
        ).status
        == 0
    )
    return out


def error_rate(folder, experiment, data, *overrides, ranks=2):
    paths = [f"data.train.path={data}train", f"data.val.path={data}test", "eval.every_steps=99999"]
    run = train(folder, f"experiment={experiment}", *paths, *overrides, ranks=ranks, timeout=600)
    wer = run.summary["val"]["wer"]
    print(f"{experiment} {' '.join(overrides)}: WER {wer:.2%} after {run.result.seconds:.0f} s")
    return wer


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize(("kind", "most"), [("", 0.05), ("strings_", 0.15)])
def test_digits_are_learnt_within_ten_minutes(digits, tmp_path, experiment, kind, most):
    assert error_rate(tmp_path / "run", experiment, f"{digits}/{kind}") <= most


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_a_step_three_times_as_large_gives_no_worse_a_model(digits, tmp_path, experiment):
    larger = "batch.per_step=6"
    cases = {
        "base": ["batch.per_step=2"],
        "scaled": [larger],
        "unscaled": [larger, "optim.scaling=none"],
    }
    means = {
        name: statistics.mean(
            error_rate(
                tmp_path / f"{name}{seed}",
                experiment,
                f"{digits}/",
                *case,
                f"seed={seed}",
                ranks=None,
            )
            for seed in range(3)
        )
        for name, case in cases.items()
    }
    print(experiment, means)
    assert means["scaled"] <= means["base"] + 0.015
