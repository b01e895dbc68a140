"""What a release wrote opens in every later one. Add a folder for each new format; change none."""

import shutil

import torch
from harness import TESTS, Run, hvdtrain, train

from hvdtrain.checkpoint.export import read_trained

RELEASED = TESTS / "released"


def test_a_run_of_format_1_resumes_as_if_unbroken_and_can_be_shown(tmp_path):
    old = Run(shutil.copytree(RELEASED / "run-1", tmp_path / "old"))
    assert ": paused" in hvdtrain("status", old.path).stdout
    assert hvdtrain("report", old.path).status == 0
    settings = ["--config-path", RELEASED / "run-1", "train.stop_after=null"]
    assert "resumes after step 3" in train(old.path, *settings).result.stdout
    torch.testing.assert_close(old.weights, train(tmp_path / "new", *settings).weights)
    assert [line["step"] for line in old.steps] == [1, 2, 3, 4, 5, 6]


def test_an_export_of_format_1_holds_its_runs_average():
    exported, run = (read_trained(str(RELEASED / name)) for name in ("export-1", "run-1"))
    assert exported.weights["centre"].equal(run.weights["centre"]) and exported.steps == [3]
