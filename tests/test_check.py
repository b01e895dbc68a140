"""hvdtrain check finds planted mistakes, each with its evidence and remedy, and no others."""

import re

import pytest
import users
from harness import hvdtrain, toy


def model(name):
    return [f"model._target_=users.{name}"]


PADDED = [*model("Pooling"), "data.train._target_=users.Padded"]
MISTAKES = {
    "a mean loss": (model("MeanLoss"), [r"return a mean.* give [\d.]+ together.*reduction='sum'"]),
    "a noisy mean loss": ([*model("Noisy"), "model.mean=true"], ["return a mean"]),
    "a logged mean": (model("MeanLogged"), [r"self.log\('acc'.*a mean.*batch's sum"]),
    "a tensor for each example": (
        [*model("PerExample"), "data.val={_target_:users.Rows,count:64}"],
        ["'chances' with a row"],
    ),
    "a softmax along the batch": (
        model("WrongAxis"),
        [r"in the batch. Examples \d+ and \d+ give.*softmax"],
    ),
    "padding in a mean": ([*PADDED, "model.masks=false"], [r"its padding.* alone, but .*Mask"]),
    "an unused layer": (model("Unused"), [r"spare.weight, spare.bias \(72 of .*freeze"]),
    "a detached loss": (
        [*model("Fruitless"), "model.kind=detached"],
        ["No parameter gets a gradient"],
    ),
    "layers in a list": (model("Listed"), ["blocks of Listed.*no optimizer.*nn.ModuleList"]),
    "a group left out": (model("Ungrouped"), [r"leaves out encoder.weight.*Add them"]),
    "an unseeded generator": (
        ["data.train._target_=users.Unseeded"],
        ["differs when it is read again", "outside the seeds.*step 1 has the loss"],
    ),
    "a generator of its own": (
        model("OwnGenerator"),
        ["outside the checkpoint.*step 3 has", "another order"],
    ),
    "a generator that is saved": (model("SavedGenerator"), ["another order, step 1 has the loss"]),
    "a counter in an attribute": (
        model("Counting"),
        ["outside the checkpoint.*calls is 4, and not 8"],
    ),
    "a collective": (model("Gathering"), [r"is_initialized \(users.py, line \d+\)"]),
    "SyncBatchNorm": (model("Synchronized"), ["SyncBatchNorm"]),
    "state that cannot be saved": (
        ["hooks.a={_target_:users.Remembering,kind:deque}"],
        ["seen is a deque"],
    ),
    "validation examples in training": (
        ["data.val={_target_:users.Rows,first:43}"],
        ["5 of the 5 that were read. Its example 0 is training example 43"],
    ),
}
RIGHT = {
    "plain": toy("rows", users.VAL),
    "a model that fits in memory once": toy("rows", users.VAL, *model("Solitary")),
    "masked padding": toy("rows", *PADDED),
    "noise in the loss": toy("rows", *model("Noisy")),
    "a frozen teacher": toy("rows", *model("Preferring")),
    "a gradient in the loss": toy("rows", *model("Physical"), "~data.val"),
    "a hook that thaws": toy("rows", *model("Filtered"), "hooks.thaw._target_=users.Thaw"),
    "examples that are drawn": toy(
        "rows", "data.train._target_=habits.Drawn", "data.val._target_=habits.Drawn"
    ),
    "texts with a row of tags": toy(
        "rows",
        "model._target_=habits.Reading",
        "data.train._target_=habits.Tagged",
        "data.val={_target_:habits.Tagged,count:20}",
    ),
    "BatchNorm in pieces": toy("rows", "model._target_=reported.Normalized", "batch.split=8"),
    "a scheduler with the run's length": toy(
        "rows", "schedule={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:0.1,total_steps:60}"
    ),
    "BatchNorm, dropout and augmentation": toy("pictures"),
}
QUICK = ("a mean loss", "padding in a mean", "a generator of its own", "plain")


def cases(named):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in named]


@pytest.mark.parametrize("name", cases(MISTAKES))
def test_a_planted_mistake_is_found_and_nothing_else(name):
    overrides, patterns = MISTAKES[name]
    result = hvdtrain("check", *toy("rows", *overrides, "cluster.threads=1"))
    findings = re.findall(r"(?m)^\d+\. (.*)", result.stdout)
    assert result.status == 2 and len(findings) == len(patterns), result.output
    assert all(map(re.search, patterns, findings)), result.output


@pytest.mark.parametrize("name", cases(RIGHT))
def test_right_code_has_no_findings_and_leaves_no_run(tmp_path, name):
    result = hvdtrain("check", *RIGHT[name], "cluster.threads=1", f"run.dir={tmp_path}/run")
    assert result.status == 0 and "No findings" in result.stdout, result.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("augment", [True, False])
def test_comparison_of_the_sets_admits_that_augmentation_hides_examples(augment):
    result = hvdtrain("check", *toy("pictures", f"data.train.augment={augment}"))
    assert "Compared 11 of the 11" in result.output
    assert ("noise in data.train would hide" in result.output) == augment


def test_check_runs_on_a_gpu(standin_gpus):
    assert hvdtrain("check", *toy("pictures", "cluster=three_servers")).status == 0
    result = hvdtrain("check", *toy("rows", *PADDED, "model.masks=false"))
    assert result.status == 2 and "on cuda:0" in result.stdout and "its padding" in result.stdout
