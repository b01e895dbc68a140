"""The event files, as TensorBoard's own loader reads them, and writers that cannot start."""

import shutil
from pathlib import Path

import pytest
from harness import Run, events, hvdtrain, toy

from hvdtrain import UsageError
from hvdtrain.monitor.writers import TensorBoard
from hvdtrain.recipes.mlflow import MLflow


def write(writer, *steps):
    for step in steps:
        writer.write({"step": step, "loss": 1 / step})


def start(folder, resumed_at, *steps):
    writer = TensorBoard(folder, resumed_at)
    write(writer, *steps)
    writer.close()


def steps_in(folder):
    return events(Run(folder), "train/loss")


def test_a_step_is_in_the_file_when_write_returns(tmp_path):
    (folder := tmp_path / "a: b").mkdir()
    write(writer := TensorBoard(folder, 0), 1, 2)
    assert steps_in(folder) == [1, 2]
    writer.close()


def test_resumes_within_one_second_leave_each_step_once(tmp_path):
    start(tmp_path, 0, 1, 2, 3, 4)
    start(tmp_path, 3, 4, 5)
    start(tmp_path, 5, 6)
    assert steps_in(tmp_path) == [1, 2, 3, 4, 5, 6]
    start(tmp_path, 2, 3)
    assert steps_in(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize(("lost_bytes", "step"), [(0, 2), (3, 3), (40, 3)])
def test_a_resume_cuts_the_releases_file_and_half_a_record(tmp_path, lost_bytes, step):
    shutil.copytree(
        Path(__file__).with_name("released") / "tensorboard-1", tmp_path / "tensorboard"
    )
    (file,) = tmp_path.glob("tensorboard/*")  # steps 1 to 4
    file.write_bytes(file.read_bytes()[: -lost_bytes or None])
    start(tmp_path, step, *range(step + 1, 6))
    assert steps_in(tmp_path) == [1, 2, 3, 4, 5]


@pytest.mark.launches
def test_mlflow_skinny_with_no_uri_is_refused_before_step_1(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    writer = "log.writers.mlflow._target_=pictured.skinny_mlflow"
    result = hvdtrain(*toy("pictures", writer, "train.max_steps=2", f"run.dir={tmp_path}"))
    result.refused("log.writers.mlflow cannot start", "log.mlflow=http", "pip install sqlalchemy")
    assert (Run(tmp_path).steps, Run(tmp_path).summary["status"]) == ([], "failed")


@pytest.mark.slow
def test_an_mlflow_uri_with_no_scheme_is_refused(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    with pytest.raises(UsageError, match=r"(?s)mlflow=http://localhost:5000.*unsupported URI"):
        MLflow("localhost:5000")
