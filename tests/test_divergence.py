"""Bad weights never displace good ones, and a run can go back."""

import json
import shlex
import shutil

import pytest
from harness import Run, execute, hvdtrain, toy, train
from safetensors.torch import load_file

BASE = toy("pictures", "batch.size=8", "batch.per_step=3", "train.exact=true", "cluster.threads=1")
BASE += ["train.max_steps=24", "checkpoint.every_steps=3", "log.every_steps=1"]
LINE = [*BASE, "model._target_=mishaps.Line", "optim.momentum=0", "optim.scaling=none"]
LINE += ["schedule.shape=constant", "checkpoint.keep_best=0", "checkpoint.keep_last=1"]

pytestmark = pytest.mark.slow


def spoilt(step, factor="nan"):
    return f"hooks.spoil={{_target_:mishaps.Spoil,step:{step},factor:{factor}}}"


def steps_of(folder):
    return [int(path.name[5:]) for path in Run(folder).checkpoints]


def advised(result):
    """Return the command in a report, and its arguments for hvdtrain."""
    (line,) = (line for line in result.stderr.splitlines() if "run.resume_from=" in line)
    words = shlex.split(line.split("<stderr>:")[-1])
    return words, words[words.index("hvdtrain") + 1 :]


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize(
    ("step", "factor", "good"),
    [(7, "nan", 6), (9, "nan", 6), (9, 1e30, 6), (23, "nan", 21), (23, 1e30, 21), (24, 1e30, 21)],
)
def test_bad_weights_leave_a_good_checkpoint_and_advice_that_works(
    tmp_path, ranks, step, factor, good
):
    settings = [*LINE, "optim.lr=0.002", spoilt(step, factor), f"run.dir={tmp_path}"]
    result = hvdtrain(*settings, ranks=ranks)
    result.refused("has diverged", f"last good checkpoint is that of step {good}", status=1)
    assert Run(tmp_path).summary["status"] == "failed" and good in steps_of(tmp_path)
    for checkpoint in Run(tmp_path).checkpoints:
        assert all(t.isfinite().all() for t in load_file(checkpoint / "model.safetensors").values())
    if steps_of(tmp_path)[-1] > good:
        assert f"--checkpoint {good} chooses" in hvdtrain("eval", tmp_path).stderr
    again = hvdtrain(*advised(result)[1], ranks=ranks)
    summary = Run(tmp_path).summary
    assert f"resumes after step {good}" in again.stdout and summary["status"] == "finished"
    assert summary["val"]["loss"] < 1 and steps_of(tmp_path) == [24]


@pytest.mark.usefixtures("each_device")
@pytest.mark.launches
def test_the_command_after_a_slow_explosion_runs_as_printed(tmp_path):
    ramp = ["optim.lr=0.06", "schedule.warmup_steps=60", "train.max_steps=120", "data.val=null"]
    result = hvdtrain(*LINE, *ramp, f"run.dir={tmp_path}/a b", ranks=2, launcher="mpi")
    assert result.status == 1 and "diverged" in result.stderr, result.output
    run = Run(tmp_path / "a b")
    good, losses = run.summary["last_good"], [line["loss"] for line in run.steps]
    assert good > 3 and losses[good] < 12 * losses[0] and steps_of(run.path)[-1] > good + 3
    assert execute(advised(result)[0]).status == 0
    assert run.summary["status"] == "finished" and run.steps[-1]["loss"] < 1


def test_a_divergence_before_any_good_save_is_told_to_start_again(tmp_path):
    result = hvdtrain(*LINE, "optim.lr=0.002", spoilt(3, 1e30), f"run.dir={tmp_path}")
    result.refused("no checkpoint from before the divergence", "run.resume_from=0", status=1)
    assert hvdtrain(*advised(result)[1]).status == 0
    assert [line["step"] for line in Run(tmp_path).steps] == list(range(1, 25))


def test_bad_examples_at_the_end_and_masks_are_no_divergence(tmp_path):
    poisoned = [*BASE, "batch.shuffle=false", "data.train.poisoned=[50,80]", "train.max_steps=4"]
    run = train(tmp_path / "a", *poisoned, "checkpoint.keep_last=1", "checkpoint.keep_best=0")
    assert (run.summary["status"], run.summary["skipped_steps"]) == ("finished", 2)
    assert steps_of(run.path) == [4] and run.sha == train(tmp_path / "b", *poisoned, ranks=2).sha
    masked = ["model._target_=mishaps.Masked", "hooks.mask._target_=mishaps.Mask"]
    assert train(tmp_path / "c", *BASE, *masked).summary["status"] == "finished"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), *BASE, "checkpoint.keep_every=6")


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole.path, tmp_path / "run")


@pytest.mark.parametrize("ranks", [None, 2])
def test_going_back_keeps_later_checkpoints_and_repeats_the_run(whole, copy, ranks):
    later = {p.name: (p / "manifest.json").read_bytes() for p in whole.checkpoints[-3:]}
    run = train(copy, *BASE, "run.resume_from=6", ranks=ranks)
    assert "resumes after step 6" in run.result.stdout and run.sha == whole.sha
    assert [line["step"] for line in run.steps] == list(range(1, 25))
    for name, manifest in later.items():
        assert (copy / f"checkpoints/{name}.later-1/manifest.json").read_bytes() == manifest
    assert run.config.run.resume_from is None and run.summary["best"] == whole.summary["best"]


def test_the_same_command_goes_back_once_and_other_settings_go_back_again(copy):
    back = [*BASE, "run.resume_from=6", "run.allow_changes=[optim.lr]", "checkpoint.keep_every=6"]
    train(copy, *back, "optim.lr=0.01", "train.stop_after=10")
    assert "resumes after step 10" in train(copy, *back, "optim.lr=0.01").result.stdout
    assert "resumes after step 6" in train(copy, *back, "optim.lr=0.02").result.stdout


def test_a_checkpoint_that_was_set_aside_can_be_returned_to(whole, copy):
    other = ["run.resume_from=6", "optim.lr=0.001", "run.allow_changes=[optim.lr]"]
    train(copy, *BASE, *other, "train.stop_after=16")
    run = train(copy, *BASE, "run.resume_from=18")
    assert "resumes after step 18" in run.result.stdout and run.sha == whole.sha
    assert not {15, 16} & set(steps_of(copy))
    assert [line["loss"] for line in run.steps] == [line["loss"] for line in whole.steps]
    assert "resumes after step 24" in train(copy, *BASE).result.stdout


def test_a_refused_way_back_changes_nothing(copy, tmp_path):
    before = {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}
    hvdtrain(*BASE, "run.resume_from=7", f"run.dir={copy}").refused(
        "no checkpoint", "Choose from 24, 21,"
    )
    hvdtrain(*BASE, "run.resume_from=6", "seed=1", f"run.dir={copy}").refused("seed: 0 -> 1")
    assert before == {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}
    hvdtrain(*BASE, "run.resume_from=6", f"run.dir={tmp_path}/new").refused(
        "Set run.dir to the folder"
    )
    (copy / "checkpoints/step-00000006/state.json").write_text("{}")
    hvdtrain(*BASE, "run.resume_from=6", f"run.dir={copy}").refused("is damaged")


@pytest.mark.launches
def test_a_restart_by_launch_does_not_go_back_again(tmp_path):
    settings = [*BASE, "model._target_=mishaps.FailsOnce", "checkpoint.keep_every=3"]
    sha = train(tmp_path, *settings, env={"TOY_ONCE": str(tmp_path)}).sha
    words = ["launch", *settings, "run.resume_from=3", "launch.backoff=0", f"run.dir={tmp_path}"]
    result = hvdtrain(*words, env={"TOY_ONCE": f"{tmp_path}/once"})
    assert "after step 3" in result.stdout and "after step 6" in result.stdout, result.output
    assert Run(tmp_path).sha == sha


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_sweep_goes_on_after_a_diverging_value_and_ends_with_a_table(tmp_path, ranks):
    settings = [*LINE, "optim.lr=0.001,1000,0.002", f"run.dir={tmp_path}"]
    result = hvdtrain("--multirun", *settings, ranks=ranks)
    summaries = [json.loads((tmp_path / f"{n}/summary.json").read_text()) for n in range(3)]
    assert [each["status"] for each in summaries] == ["finished", "failed", "finished"]
    rows = [line.split() for line in result.stdout.splitlines()[-3:]]
    assert [row[1:3] for row in rows] == [
        ["optim.lr=0.001", "finished"],
        ["optim.lr=1000", "failed"],
        ["optim.lr=0.002", "finished"],
    ]
    assert f"{summaries[2]['best']['loss']:.4g}" in rows[2] and result.status == 1
    logs = [(tmp_path / f"{n}/train.log").read_text() for n in range(3)]
    assert ["Error" in log for log in logs] == [False, True, False]
    assert [log.count("Job ") for log in logs] == [1, 1, 1]
    assert f"run.dir={tmp_path}/1" in advised(result)[1] and "--multirun" not in advised(result)[1]


@pytest.mark.parametrize("more", [[], ["batch.split=2", "train.exact=false", "batch.per_step=5"]])
def test_a_sweep_goes_on_after_a_value_that_makes_the_task_raise_on_one_rank(tmp_path, more):
    settings = [*LINE, "model._target_=mishaps.Picky", *more]
    result = hvdtrain("-m", *settings, "optim.lr=1e30,0.002", f"run.dir={tmp_path}", ranks=2)
    assert result.status == 1 and result.stderr.count("ValueError: the loss is out of") == 1
    assert "rank 1" in Run(tmp_path / "0").summary["error"]["report"]
    alone = train(tmp_path / "alone", *settings, "optim.lr=0.002", ranks=2)
    assert Run(tmp_path / "1").sha == alone.sha


@pytest.mark.launches
def test_a_stop_that_comes_as_a_run_finishes_ends_the_sweep(tmp_path):
    settings = [*BASE, "seed=1,2", "hooks.late._target_=mishaps.StopsLate", f"run.dir={tmp_path}"]
    result = hvdtrain("-m", *settings, ranks=2, launcher="mpi")
    assert result.status == 0 and "1 of its jobs not begun" in result.stdout, result.output
    assert Run(tmp_path / "0").summary["status"] == "finished" and not (tmp_path / "1").exists()


def test_a_loss_that_rises_by_design_survives_a_bad_example_before_a_save(tmp_path):
    settings = [*BASE, "model._target_=mishaps.Annealed", "batch.shuffle=false"]
    run = train(tmp_path, *settings, "data.train.poisoned=[80]", "checkpoint.every_steps=4")
    assert (run.summary["status"], run.summary["skipped_steps"]) == ("finished", 6)


@pytest.mark.parametrize(("factor", "status"), [(1e30, "failed"), (1e6, "paused")])
def test_a_pause_prunes_nothing_for_weights_that_have_just_gone_bad(tmp_path, factor, status):
    settings = [*LINE, "optim.lr=0.002", "data.val=null", spoilt(7, factor), "train.stop_after=7"]
    result = hvdtrain(*settings, f"run.dir={tmp_path}")
    assert "last good checkpoint is that of step 6" in result.stderr, result.output
    assert Run(tmp_path).summary["status"] == status and 6 in steps_of(tmp_path)
