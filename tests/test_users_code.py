"""A user's PyTorch code gives PyTorch's result, or a message."""

import json
import math
import sys

import pytest
import torch
import users
from harness import hvdtrain, toy, traced, train
from torch import nn

from hvdtrain.checkpoint import format as layout
from hvdtrain.cli.arguments import load_config
from hvdtrain.config.overrides import expand_sweep
from hvdtrain.config.sources import Sources
from hvdtrain.data.plan import epochs
from hvdtrain.modes import in_eval_mode, start_training

SHORT = toy("rows", "batch.size=4", "batch.per_step=3", "train.max_steps=6", "optim.scaling=none")
SHORT += ["log.tensorboard=false", "log.every_steps=1"]
THAW = ["hooks.thaw._target_=users.Thaw", "checkpoint.keep_every=1"]


def moved(run, name, start, end):
    first, last = (layout.read(run.checkpoints[step - 1]).weights[name] for step in (start, end))
    return not first.equal(last)


def test_a_frozen_teacher_stays_in_eval_mode(tmp_path):
    run = train(
        tmp_path, *SHORT, "model._target_=users.Preferring", users.VAL, "eval.every_steps=2"
    )
    assert run.steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert run.weights["teacher.0.num_batches_tracked"] == 0


def test_only_layers_that_are_meant_to_stay_in_eval_mode_do():
    def block(frozen):
        return nn.Sequential(nn.Linear(2, 2).requires_grad_(not frozen), nn.Dropout())

    parts = {
        "pretrained": block(False).eval(),
        "teacher": block(True).eval(),
        "frozen": block(True),
    }
    parts["lora"] = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), block(False)).eval()
    start_training(model := nn.ModuleDict({**parts, "norm": nn.BatchNorm1d(2).eval()}))
    assert in_eval_mode(model) == ["teacher", "teacher.0", "teacher.1", "lora.0", "norm"]


def test_a_hook_that_leaves_the_task_in_eval_mode_is_named(tmp_path):
    run = train(tmp_path, *SHORT, "hooks.sample._target_=users.Sampling")
    assert run.result.stderr.count("hooks.sample.on_step has left the task in eval mode") == 1


def test_accumulation_that_scales_a_rate_with_no_reference_batch_is_warned_of(tmp_path):
    settings = [*SHORT, "optim.scaling=linear", "schedule.warmup=0", "train.max_steps=1"]
    run = train(tmp_path / "a", *settings)
    assert run.steps[0]["lr"] == 0.12 and "set optim.reference_batch" in run.result.stderr
    assert not train(tmp_path / "b", *settings, "optim.reference_batch=4").result.stderr


def test_an_explicit_warm_up_starts_near_zero_and_a_run_under_way_keeps_its_own(tmp_path):
    settings = [*SHORT, "optim=adamw", "schedule.warmup_steps=30"]
    new = train(tmp_path / "new", *settings)
    assert [line["lr"] for line in new.steps[:2]] == pytest.approx([1e-6, 1.009e-4])
    train(tmp_path / "old", *settings, "schedule.warmup_from=null", "train.stop_after=2")
    assert {line["lr"] for line in train(tmp_path / "old", *settings).steps} == {1e-3}
    given = {"schedule.max_lr": 1, "schedule._target_": "torch.optim.lr_scheduler.OneCycleLR"}
    assert load_config(Sources(), [], given=given).schedule.arguments == {"max_lr": 1}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 3])
def test_torchmetrics_see_the_whole_set_and_nothing_else(tmp_path, ranks, each_device):
    from sklearn import metrics

    settings = [*SHORT, "model._target_=users.Scored", "eval.every_steps=2", "loader.workers=0"]
    sets = "data.val={a:{_target_:users.Rows,count:30},b:{_target_:users.Rows,count:7}}"
    run, model = train(tmp_path, *settings, sets, ranks=ranks), users.Net()
    model.load_state_dict(run.weights)
    for name, data in (("a", users.Rows(30)), ("b", users.Rows(7))):
        chances = model(data.x).softmax(1)[:, 1].detach()
        expected = {
            "auroc": metrics.roc_auc_score(data.y, chances),
            "BinaryAccuracy": metrics.accuracy_score(data.y, chances > 0.5),
            "BinaryF1Score": metrics.f1_score(data.y, chances > 0.5),
            "PearsonCorrCoef": torch.corrcoef(torch.stack([chances, data.y]))[0, 1].item(),
        }
        found = {key: run.summary["val"][f"{name}/{key}"] for key in expected}
        assert found == pytest.approx(expected, abs=1e-5)


def test_a_thawed_layer_trains_though_the_groups_left_out_frozen_ones(tmp_path):
    run = train(tmp_path / "run", *SHORT, *THAW, "model._target_=users.Filtered")
    assert moved(run, "encoder.weight", 2, 3) and not moved(run, "encoder.weight", 1, 2)
    result = hvdtrain(*SHORT, *THAW, "model._target_=users.HeadOnly", f"run.dir={tmp_path}/no")
    result.refused("encoder.weight, encoder.bias are no longer frozen", "parameter_groups()")


def test_a_thawed_layer_stays_so_when_the_models_config_changes(tmp_path):
    settings = [*SHORT, *THAW, "model._target_=users.Freezable"]
    train(tmp_path, *settings, "train.stop_after=4")
    run = train(tmp_path, *settings, "model.freeze_head=true", "run.allow_changes=[model]")
    assert moved(run, "encoder.weight", 4, 6) and not moved(run, "head.weight", 4, 6)


@pytest.mark.parametrize("steps", [3, 500])
@pytest.mark.parametrize(
    ("kind", "cause"),
    [("detached", ".detach()"), ("rewrapped", "torch.tensor()"), ("uncounted", "count was zero")],
)
def test_a_run_that_learns_nothing_fails_with_the_cause(tmp_path, kind, cause, steps):
    settings = [*SHORT, "model._target_=users.Fruitless", f"model.kind={kind}"]
    result = hvdtrain(*settings, f"train.max_steps={steps}", f"run.dir={tmp_path}")
    result.refused(f"Nothing has been learnt in {min(steps, 10)} steps", cause)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


@pytest.mark.slow
def test_the_watchdog_never_calls_the_dataset(tmp_path):
    run = train(tmp_path / "run", *SHORT, "data.train._target_=users.SharedHandle")
    assert run.result.seconds > 1 and run.sha == train(tmp_path / "plain", *SHORT).sha


def test_an_exact_run_with_clipping_has_one_result_for_any_bucket_size(tmp_path):
    settings = [*SHORT, "train.exact=true", "optim.clip_norm=0.05", "train.max_steps=24"]
    runs = [
        train(tmp_path / mb, *settings, f"train.bucket_mb={mb}") for mb in ("null", "1e-5", "1e-3")
    ]
    assert len({run.sha for run in runs}) == 1


JOINED = [*SHORT, "model._target_=users.Pooling", "data.train._target_=users.joined"]


@pytest.mark.parametrize("limit", ["batch.size=4", "batch.max_tokens=60"])
def test_subsets_and_concatenations_keep_collate_sizes_and_set_epoch(tmp_path, limit):
    settings = [*JOINED, limit, "train.exact=true"]
    train(tmp_path, *settings, "train.stop_after=3")
    lines = train(tmp_path, *settings, ranks=2).steps
    assert all(line["epoch_of_data"] == line["epoch"] for line in lines) and lines[-1]["epoch"]


def test_a_concatenation_of_datasets_that_collate_differently_is_refused(tmp_path):
    result = hvdtrain(*JOINED, "data.train.pad=1", f"run.dir={tmp_path}")
    result.refused("collate an example differently", "Subclass ConcatDataset")


def test_changed_source_is_named_on_a_resume(tmp_path, monkeypatch, capsys):
    file = tmp_path / "changing.py"
    file.write_text("from users import Net\nclass Mine(Net): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "changing", raising=False)
    settings = [*SHORT, "model._target_=changing.Mine"]
    train(tmp_path / "run", *settings, "train.stop_after=1")
    assert not train(tmp_path / "run", *settings, "train.stop_after=2").result.stderr
    file.write_text("from users import Net\nclass Mine(Net): gain = 2\n")
    assert (
        f"{file} changed since the checkpoint" in train(tmp_path / "run", *settings).result.stderr
    )


def test_a_planner_that_has_changed_starts_the_epoch_again_and_says_so(tmp_path, monkeypatch):
    settings = toy("pictures", "train.epochs=1", "batch.size=8", f"model.trace={tmp_path}/trace")
    train(tmp_path / "run", *settings, "train.stop_after=5")
    monkeypatch.setattr(epochs, "derive", lambda *_: 1)
    assert "orders the examples differently" in train(tmp_path / "run", *settings).result.stderr
    later = [i for entry in traced(tmp_path / "trace") if entry["step"] > 5 for i in entry["ids"]]
    assert sorted(later) == list(range(96))


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("optim.momentum=nan", "optim.momentum is nan, but must be a number"),
        ("optim.weight_decay=inf", "optim.weight_decay is inf"),
        ("cluster.hang_timeout=1e10", "must be at most 1000000000"),
        ("batch.split=0", "must be auto, or a whole number"),
    ],
)
def test_a_value_that_cannot_work_is_a_config_error(tmp_path, override, phrase):
    hvdtrain(*SHORT, override, f"run.dir={tmp_path}/run").refused(phrase)


def test_the_longest_timeouts_work(tmp_path):
    keys = ("hang_timeout", "long_work_timeout", "start_timeout")
    assert train(tmp_path, *SHORT, *(f"cluster.{key}=1e9" for key in keys), ranks=2).sha


@pytest.mark.parametrize("name", ["1.10", "007", "1e3", "2024_01"])
def test_a_folder_is_named_as_typed(name):
    overrides = [f"run.dir={name}", "data=image_folder", f"data.root={name}"]
    for words in (overrides, *expand_sweep(overrides)):
        config = load_config(Sources(), words, import_targets=False)
        assert (config.run.dir, config.data["train"]["path"]) == (name, f"{name}/train")


@pytest.mark.slow
def test_advice_on_the_batch_comes_from_the_whole_run_and_knows_the_datas_size(tmp_path):
    noise = train(tmp_path, ranks=2).summary["noise_scale"]
    assert noise["examples"] < 1437 / 2 and "about" in noise["text"]


def test_without_shuffling_every_epoch_takes_the_examples_in_their_order(tmp_path):
    settings = toy("sentences", "batch.shuffle=false", "batch.max_tokens=45", "batch.per_step=2")
    settings += ["train.epochs=2", f"model.trace={tmp_path}/trace", "data.val=null"]
    train(tmp_path / "run", *settings, "train.stop_after=3")
    train(tmp_path / "run", *settings, "batch.per_step=3")
    assert [i for entry in traced(tmp_path / "trace") for i in entry["ids"]] == [*range(50)] * 2


def test_a_hook_that_wakes_a_frozen_teacher_is_named(tmp_path):
    hook = "hooks.sample._target_=habits.SamplingAndBack"
    run = train(tmp_path, *SHORT, "model._target_=users.Preferring", hook)
    assert run.result.stderr.count("on_step has put the frozen teacher in training mode") == 1


@pytest.mark.slow
def test_a_best_score_so_far_is_kept_and_a_metric_in_a_plain_dict_is_merged(tmp_path):
    settings = [*SHORT, "model._target_=habits.WorstSoFar", users.VAL, "eval.every_steps=1"]
    scores = [line["val"] for line in train(tmp_path, *settings, ranks=2).lines if "val" in line]
    losses = [each["loss"] for each in scores]
    assert scores[-1]["worst"] == pytest.approx(max(losses)) and losses[-1] < max(losses)
    assert {each["seen"] for each in scores} == {20}
