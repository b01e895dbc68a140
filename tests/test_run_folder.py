"""What the commands say of a run folder is true, whatever has happened to it."""

import errno
import json
import os
import re
import resource
import shutil
import signal
import time

import psutil
import pytest
import torch
from harness import Job, Run, command, events, execute, hvdtrain, kept_job, toy, train
from torch import nn

from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint.export import read_trained
from hvdtrain.checkpoint.store import Store
from hvdtrain.checkpoint.tensor_files import TensorFile
from hvdtrain.training.loading import load_into
from hvdtrain.training.optim.optimizer_state import OptimizerState

BASE = toy("pictures", "batch.size=8", "batch.per_step=3", "train.exact=true", "cluster.threads=1")
BASE += ["train.max_steps=12", "log.every_steps=1"]


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *BASE)


@pytest.mark.parametrize("change", ["data.val.count=9", "eval.mode=max", "eval.metric=accuracy"])
def test_the_summary_retention_and_eval_agree_on_the_best_after_a_change(tmp_path, change):
    settings = [*BASE, "eval.every_steps=1", "checkpoint.keep_last=1"]
    train(tmp_path, *settings, "train.stop_after=4")
    harder = ["+model.gain=8"] * change.startswith("data")
    allowed = "run.allow_changes=[data.val,eval,model]"
    run = train(tmp_path, *settings, change, *harder, allowed)
    best = run.summary["best"]["step"]
    assert best > 4 and Store(tmp_path).best() == best and "best is found anew" in run.result.stderr
    assert {int(path.name[5:]) for path in run.checkpoints} == {best, 12}
    assert f"checkpoint of step {best}" in hvdtrain("eval", tmp_path, "--checkpoint=best").stderr


def test_a_best_score_without_a_checkpoint_is_not_passed_over_in_silence(tmp_path):
    settings = [*BASE, "eval.mode=max", "checkpoint.keep_best=0", "checkpoint.keep_last=1"]
    best = train(tmp_path, *settings).summary["best"]["step"]
    assert f"step {best}, which has no" in hvdtrain("eval", tmp_path, "--checkpoint=best").stderr


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize(("fate", "step"), [("deleted", 5), ("moved", 5), ("deleted", 12)])
def test_a_folder_that_goes_mid_run_is_made_again(unbroken, tmp_path, ranks, fate, step):
    to = f"{tmp_path}/elsewhere" if fate == "moved" else "null"
    meddling = f"hooks.meddle={{_target_:mishaps.Meddle,step:{step},to:{to}}}"
    run = train(tmp_path / "run", *BASE, meddling, ranks=ranks)
    assert f"has been {fate}" in run.result.stderr and run.sha == unbroken.sha
    assert fate != "moved" or to in run.result.stderr
    assert [line["step"] for line in run.steps] == events(run, "train/loss") == list(range(1, 13))
    assert ": finished" in hvdtrain("status", run.path).stdout
    assert read_trained(str(run.path)).steps == [12]
    assert "resumes after step 12" in hvdtrain("--config-path", run.path).stdout


def test_another_run_that_takes_a_live_ones_path_is_not_written_to(unbroken, tmp_path):
    other = shutil.copytree(unbroken.path, tmp_path / "other")
    hook = f"hooks.meddle={{_target_:mishaps.Meddle,step:2,to:{tmp_path}/old,other:{other}}}"
    hvdtrain(*BASE, hook, f"run.dir={tmp_path}/run").refused("replaced by another run")
    assert Run(tmp_path / "run").summary == unbroken.summary


def test_a_moved_run_resumes_where_it_is(unbroken, tmp_path):
    train(tmp_path / "old", *BASE, "train.stop_after=5")
    moved = Run(shutil.move(tmp_path / "old", tmp_path / "new ${x}"))
    result = hvdtrain("--config-path", moved.path, "train.stop_after=null")
    assert "resumes after step 5" in result.stdout and not (tmp_path / "old").exists()
    assert moved.sha == unbroken.sha


@pytest.mark.parametrize("moment", ["opened", "verify"])
def test_a_checkpoint_that_is_pruned_while_eval_reads_is_not_called_damaged(
    unbroken, tmp_path, monkeypatch, moment
):
    from hvdtrain.checkpoint import selection

    store = Store(shutil.copytree(unbroken.path, tmp_path / "run"))
    newer = store.path(12).rename(tmp_path / "newer")
    module = selection if moment == "opened" else layout
    real = getattr(module, moment)

    def after_a_save(*arguments):
        if newer.exists():
            newer.rename(store.path(12))
            shutil.rmtree(store.path(8))
        return real(*arguments)

    monkeypatch.setattr(module, moment, after_a_save)
    assert read_trained(str(tmp_path / "run")).steps == [12 if moment == "opened" else 8]


@pytest.mark.launches
def test_eval_reads_a_live_run_and_status_is_right_after_ctrl_c(tmp_path):
    settings = [*BASE, "train.max_steps=999999", "checkpoint.every_steps=1", "data.val.count=8"]
    settings += ["checkpoint.keep_last=1", "checkpoint.keep_best=0", f"run.dir={tmp_path}"]
    with Job(command(*settings, ranks=2)) as job:
        job.until("step 8  val")
        assert len({read_trained(str(tmp_path)).steps[0] for _ in range(100)}) > 1
        job.process.send_signal(signal.SIGINT)
        time.sleep(0.05)
        for rank in job.ranks().values():
            rank.kill()
        job.wait()
    run, summary = Run(tmp_path), Run(tmp_path).summary
    stale = {**summary, "status": "running", "step": 1, "checkpoint": 1}
    (tmp_path / "summary.json").write_text(json.dumps(stale))
    status = json.loads(hvdtrain("status", tmp_path, "--json").stdout)
    assert (status["step"], status["checkpoint"]) == (
        run.lines[-1]["step"],
        Store(tmp_path).steps()[-1],
    )


@pytest.mark.parametrize(
    "content",
    ['{"format": "v2", "id": 5}', '{"name": "mine"}', "[1]", "", '{"format": 1, "id": "../x"}'],
)
def test_another_programs_run_json_is_named_and_left_alone(tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    commands = [[name, tmp_path] for name in ("status", "stop", "eval", "report")]
    for words in (*commands, [*BASE, f"run.dir={tmp_path}"]):
        hvdtrain(*words).refused("run.json is another program's file")
    assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [("run.json", content)]


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        (errno.ENOSPC, "Free some"),
        (errno.EROFS, "Mount"),
        (errno.EDQUOT, "quota"),
        (errno.EIO, "disk"),
    ],
)
def test_a_failed_write_gets_the_remedy_for_its_cause(
    unbroken, tmp_path, monkeypatch, code, remedy
):
    def failing(*_, **__):
        raise layout.SafetensorError(f"I/O error: {os.strerror(code)} (os error {code})")

    def failing_in_turn(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(layout, "save_file", failing)
    monkeypatch.setattr(TensorFile, "write", failing_in_turn)
    hvdtrain("export", unbroken.path, tmp_path / "export").refused(os.strerror(code), remedy)
    result = hvdtrain(*BASE, f"run.dir={tmp_path}/run")
    assert result.status == 1 and remedy in result.stderr and "Traceback" not in result.stderr
    assert ("Free some" in result.stderr) == (code == errno.ENOSPC)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.launches
def test_an_export_that_really_cannot_be_written_says_why(tmp_path):
    train(tmp_path / "run", *BASE, "model={_target_:mishaps.Heavy,megabytes:2}")
    words = ["prlimit", "--fsize=1000000", *command("export", tmp_path / "run", tmp_path / "to")]
    execute(words).refused("File too large", "ulimit -f")


def test_a_data_set_whose_plan_cannot_fit_is_refused_with_the_limit(tmp_path, monkeypatch):
    used = psutil.Process().memory_info().vms
    monkeypatch.setattr(resource, "getrlimit", lambda _: (used + 5 * 10**9, -1))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    settings = [*BASE, "data.train={_target_:mishaps.Huge,length:1000000000}"]
    for words in ([*settings, f"run.dir={tmp_path}"], ["plan", *settings]):
        hvdtrain(*words).refused("1,000,000,000 examples", "16.5 GB on each rank", "enough for")


@pytest.mark.parametrize("part", ["weights", "optimizer"])
def test_unlike_hardware_has_all_of_its_state_repaired(tmp_path, part):
    settings = [
        *BASE,
        "train.exact=false",
        "optim=adam",
        "train.ema_decay=0.9",
        "train.max_steps=4",
    ]
    settings += ["model._target_=mishaps.ShowsAverage", "eval.every_steps=2", f"run.dir={tmp_path}"]
    settings += [f"hooks.drift={{_target_:mishaps.Drift,part:{part}}}"]
    result = kept_job(2).run(settings, main="toys.main_on_unlike_hardware")
    assert result.status == 0 and result.stderr.count("All ranks now take") == 1, result.output
    for name in ("optimizer", "average"):
        shown = re.findall(rf"{name} at 4: (.*)", result.stdout)
        assert len(shown) >= 2 and len(set(shown)) == 1, shown


class Counted(str):
    """A key that counts how often it is compared."""

    uses = 0
    __hash__ = str.__hash__

    def startswith(self, prefix):
        Counted.uses += 1
        return super().startswith(prefix)


def test_loading_weights_compares_no_key_with_every_layer():
    model, other = (nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(100))) for _ in range(2))
    weights = {Counted(name): tensor + 1 for name, tensor in other.state_dict().items()}
    load_into(model, weights)
    assert Counted.uses == 0
    torch.testing.assert_close(dict(model.state_dict()), weights)
    model[3].register_load_state_dict_post_hook(lambda layer, _: setattr(layer, "loaded", True))
    load_into(model, weights)
    assert model[3].loaded and Counted.uses > 100 * len(weights) / 2


def test_loading_an_optimizer_compares_no_parameter_with_every_other():
    compared = []

    class Number(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            compared.append(self)
            return int(self) == other

    class Adam(torch.optim.Adam):
        def state_dict(self):
            packed = super().state_dict()
            packed["param_groups"][0]["params"] = list(map(Number, range(300)))
            return packed

    parameters = {str(n): nn.Parameter(torch.ones(2)) for n in range(300)}
    optimizer = Adam(parameters.values())
    sum(parameters.values()).sum().backward()
    optimizer.step()
    state = OptimizerState(optimizer, parameters)
    state.load_state_dict(state.state_dict())
    assert 0 < len(compared) < 20 * len(parameters)
