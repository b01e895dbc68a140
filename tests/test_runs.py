"""A run and its folder, from the user's side."""

import os
import pty
import shutil
import subprocess
import sys

import pytest
from harness import PLAIN_TORCH, TESTS, Job, Run, command, execute, hvdtrain, toy, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SHORT = toy("pictures", "batch.size=8", "train.epochs=2")


@pytest.mark.launches
def test_default_learns_the_digits_on_two_ranks_and_fills_its_folder(tmp_path):
    result = hvdtrain(ranks=2, cwd=tmp_path)
    assert result.status == 0, result.output
    (folder,) = tmp_path.glob("runs/*")
    run = Run(folder)
    assert run.summary["val"]["accuracy"] >= 0.97
    for phrase in ("2 ranks on 1 host", "Global batch: 64 examples", "0.04 x 2 = 0.08", "ETA"):
        assert phrase in result.stdout and phrase in (folder / "train.log").read_text()
    assert result.stdout.count("Global batch") == 1
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    losses = [(event.step, event.value) for event in events.Scalars("train/loss")]
    assert losses == [(line["step"], pytest.approx(line["loss"])) for line in run.steps]
    assert len(events.Scalars("val/accuracy")) == 30


@pytest.mark.slow
def test_default_learns_with_a_step_of_24(tmp_path):
    assert train(tmp_path, "batch.per_step=24").summary["val"]["accuracy"] >= 0.96


@pytest.mark.launches
def test_terminal_gets_a_progress_bar(tmp_path):
    main, terminal = pty.openpty()
    words = list(map(str, command(*SHORT, f"run.dir={tmp_path}")))
    os.set_blocking(main, False)
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=terminal, check=True)
    subprocess.run(words, cwd=TESTS, stdout=terminal, stderr=terminal, timeout=120, check=True)
    assert "%|" in os.read(main, 2**16).decode(errors="replace")
    assert "%|" not in (tmp_path / "train.log").read_text()


@pytest.mark.launches
def test_two_jobs_share_a_machine_but_not_a_folder(tmp_path):
    words = command(*SHORT, ranks=2)
    env = {"PYTHONPATH": str(TESTS)}
    with Job(words, tmp_path, env) as first, Job(words, tmp_path, env) as second:
        assert (first.wait().status, second.wait().status) == (0, 0), first.output + second.output
    assert [Run(path).summary["status"] for path in tmp_path.glob("runs/*")] == ["finished"] * 2

    slow = [*SHORT, "data.train.delay=1", f"run.dir={tmp_path}/live"]
    with Job(command(*slow)) as live:
        live.until("Run folder")
        hvdtrain(*slow, ranks=2).refused("in use by a live job", str(live.process.pid))


@pytest.mark.launches
def test_late_rank_joins_the_same_run_folder(tmp_path):
    late = '[ "$OMPI_COMM_WORLD_RANK" = 1 ] && sleep 4; exec "$@"'
    words = ["horovodrun", "-np", 2, "sh", "-c", late, "sh", *command(*SHORT)]
    assert execute(words, cwd=tmp_path, env={"PYTHONPATH": str(TESTS)}).status == 0
    assert len(list(tmp_path.glob("runs/*"))) == 1


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    return train(tmp_path_factory.mktemp("paused"), *SHORT, "train.stop_after=5", ranks=2).path


def test_changed_result_is_refused_with_the_keys_and_can_be_allowed(paused, tmp_path):
    folder = shutil.copytree(paused, tmp_path / "run")
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    changes = [*SHORT, "optim.lr=0.001", "data.train.count=90", "train.epochs=1"]
    allow = "run.allow_changes=[data.train,data.train.count,optim.lr,train.epochs]"
    result = hvdtrain(*changes, f"run.dir={folder}", ranks=2)
    result.refused("optim.lr: 0.04 -> 0.001", "data.train: 96 examples", allow)
    assert before == {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    run = train(folder, *changes, allow)
    assert "epoch 1 starts again" in run.result.output
    assert run.summary["step"] == 11 and run.steps[-1]["lr"] < 0.002


def test_run_keeps_its_step_on_fewer_ranks_and_can_be_made_longer(paused, tmp_path):
    folder = shutil.copytree(paused, tmp_path / "run")
    finished = train(folder, *SHORT).summary
    assert (finished["status"], finished["step"]) == ("finished", 12)
    assert train(folder, *SHORT).sha == finished["weights_sha256"]
    assert train(folder, *SHORT, "train.epochs=3").summary["step"] == 18


def test_run_whose_checkpoints_are_gone_does_not_start_afresh(paused, tmp_path):
    folder = shutil.copytree(paused, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints")
    hvdtrain(*SHORT, f"run.dir={folder}").refused("was saved at step 5")


def test_folder_with_someone_elses_config_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    hvdtrain(*SHORT, f"run.dir={tmp_path}").refused("would overwrite")
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_retention_keeps_last_best_and_every_nth(tmp_path):
    rules = ["checkpoint.every_steps=2", "checkpoint.keep_last=2", "checkpoint.keep_every=9"]
    run = train(tmp_path, *SHORT, *rules, "eval.every_steps=3", "eval.mode=max")
    worst = max((line for line in run.lines if "val" in line), key=lambda line: line["val"]["loss"])
    kept = sorted({worst["step"], 9, 18, 22, 24})
    assert [int(path.name[5:]) for path in run.checkpoints] == kept


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_save_comes_when_its_minutes_have_passed_and_changes_no_result(tmp_path, ranks):
    settings = [*SHORT, "batch.per_step=3", "train.max_steps=3", "train.exact=true"]
    never, always = (
        train(
            tmp_path / str(minutes), *settings, f"checkpoint.every_minutes={minutes}", ranks=ranks
        )
        for minutes in (60, 1e-12)
    )
    assert [len(run.checkpoints) for run in (never, always)] == [1, 3] and never.sha == always.sha


@pytest.mark.parametrize(
    ("rule", "step"), [("eval.target=99", 2), ("eval.patience=2", 6)], ids=["target", "patience"]
)
def test_early_stopping(tmp_path, rule, step):
    run = train(tmp_path, *SHORT, "eval.every_steps=2", "eval.metric=id", "eval.mode=min", rule)
    assert (run.summary["status"], run.summary["reason"]) == ("finished", rule)
    assert run.summary["step"] == step


@pytest.mark.launches
def test_one_rank_needs_no_horovod_or_mpi(tmp_path):
    script = (
        "import sys; sys.modules.update(horovod=None, mpi4py=None); "
        "from hvdtrain.cli import main; sys.exit(main())"
    )
    result = execute([sys.executable, "-c", script, *SHORT, f"run.dir={tmp_path}"])
    assert result.status == 0, result.output


@pytest.mark.launches
def test_garbage_collection_walks_the_model_but_not_torchs_modules(tmp_path):
    script = """
import gc, sys, hvdtrain
from hvdtrain.cli import main

class Walked(hvdtrain.Hook):
    def on_end(self, run, summary):
        walked = set(map(id, gc.get_objects()))
        modules = [vars(sys.modules[name]) for name in ("torch", "torch._dynamo")]
        print("walked:", [id(each) in walked for each in (*modules, run.task)])

sys.exit(main())
"""
    settings = [*SHORT, "hooks.walked._target_=__main__.Walked", f"run.dir={tmp_path}"]
    result = execute([sys.executable, "-c", script, *settings], env=PLAIN_TORCH)
    assert "walked: [False, False, True]" in result.stdout, result.output


@pytest.mark.launches
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_torch_that_does_not_load_gives_its_first_error(tmp_path, ranks):
    (tmp_path / "torch.py").write_text(
        "import sys\n"
        "again, sys.tried = hasattr(sys, 'tried'), True\n"
        "raise OSError('registered twice' if again else 'libcudnn.so.9 is missing')\n"
    )
    result = hvdtrain(ranks=ranks, env={"PYTHONPATH": str(tmp_path)})
    result.refused("torch does not load on", "libcudnn.so.9 is missing", "hvdtrain setup")
