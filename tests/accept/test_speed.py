"""The speed claims that hold on any machine. The ratios to peers are for `make bench` to show."""

import json
import sys

import pytest
from harness import TESTS, execute
from testbed import why_unavailable

pytestmark = [
    pytest.mark.accept,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable())),
]


def measured(part, shared, folder):
    words = ["benchmarks", "--only", part, "--repeats", 1, "--data", shared("."), "--output"]
    result = execute([sys.executable, "-m", *words, folder / "out"], 3500, cwd=TESTS.parent)
    print(result.stdout)
    assert result.status == 0, result.output
    return json.loads((folder / "out").read_text())[part]


def test_twelve_verdicts_are_right_and_their_advice_helps(shared, tmp_path):
    cases = measured("verdicts", shared, tmp_path)
    assert len(cases) == 12 and all(case["right"] and case["gap"] < 0.05 for case in cases)
    assert all(case["gain"] > 1 for case in cases if case["wanted"] != "compute")


def test_plan_predicts_step_times_within_a_fifth(shared, tmp_path):
    rows = measured("forecast", shared, tmp_path)
    assert [row[3] for row in rows] == pytest.approx([row[4] for row in rows], rel=0.2)


def test_local_steps_and_powersgd_reach_the_rings_score_in_a_third_of_the_time(shared, tmp_path):
    sooner = measured("sooner_mlp", shared, tmp_path)["sooner"]
    assert min(*sooner["local"], *sooner["powersgd"]) >= 3
