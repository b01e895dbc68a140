"""Bringing a model: ready-made tasks, hooks, starting weights and the usual mistakes."""

import collections
import dataclasses
import itertools
import json
import shutil
import sys

import pytest
import torch
from harness import TESTS, Run, execute, hvdtrain, toy, traced, train
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from toys import ConvNet, LanguageModel

import hvdtrain as package
from hvdtrain import UsageError
from hvdtrain.checkpoint import format as layout
from hvdtrain.config.schema import TrainConfig
from hvdtrain.data.transfer import check_fields, to_device
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.recipes.supervised import Supervised
from hvdtrain.training.frozen_base import FrozenBase
from hvdtrain.training.layout import Layout
from hvdtrain.training.starting_weights import load_starting_weights

EXAMPLES = TESTS.parent / "examples"
ALONE = Layout(World())
PICTURES = {
    "model": {"_target_": ConvNet},
    "data": {"train": {"_target_": "toys.Pictures"}},
    "cluster.threads": 1,
    "batch.size": 8,
    "train.epochs": 1,
}


def fit(folder, *overrides, **changes):
    """Train in this process."""
    package.train({**PICTURES, **changes, "run": {"dir": folder}}, overrides)
    return Run(folder)


@pytest.mark.launches
def test_plain_example_is_short_and_trains_on_two_ranks_outside_the_checkout(tmp_path):
    folder = shutil.copytree(EXAMPLES / "plain", tmp_path / "plain")
    assert len((folder / "spirals.py").read_text().splitlines()) < 40
    settings = ["--config-dir", "conf", "model=spirals", "data=spirals"]
    run = train(folder / "run", *settings, ranks=2, cwd=folder)
    assert run.summary["val"]["accuracy"] > 0.95 and "Warning" not in run.result.output
    # The console script does not put the working directory on the path, as python -m does.
    labels = execute(["hvdtrain", "predict", "run"], cwd=folder).stdout.split()
    assert (
        sum(int(label) == n % 2 for n, label in enumerate(labels))
        == 200 * run.summary["val"]["accuracy"]
    )


def test_hooks_average_and_early_stopping_survive_a_resume_on_other_ranks(tmp_path):
    settings = toy("pictures", "train.exact=true", "batch.size=4", "batch.per_step=6")
    settings += ["hooks.thaw={_target_:toys.Thaw,after:3}", "train.ema_decay=0.9"]
    settings += ["eval.every_steps=2", "eval.metric=accuracy", "eval.patience=4"]
    unbroken = train(tmp_path / "unbroken", *settings)
    assert unbroken.summary["reason"] == "eval.patience=4" and unbroken.summary["step"] > 8
    train(tmp_path / "run", *settings, "train.stop_after=7", ranks=3)
    resumed = train(tmp_path / "run", *settings, ranks=2)
    for key in ("weights_sha256", "step", "reason", "val", "best"):
        assert resumed.summary[key] == unbroken.summary[key]
    ends = [layout.read(run.checkpoints[-1]).unpack()[1] for run in (resumed, unbroken)]
    torch.testing.assert_close(ends[0]["average"], ends[1]["average"], atol=0, rtol=0)
    hooks = [json.loads((run.path / "hook.json").read_text()) for run in (resumed, unbroken)]
    assert hooks[0] == hooks[1] and hooks[0]["evaluations"] == unbroken.summary["step"] // 2


def test_logged_values_and_named_sets_are_summed_over_ranks(tmp_path):
    sets = "data.val={a:{_target_:toys.Pictures,count:5},b:{_target_:toys.Pictures,count:9}}"
    settings = toy("pictures", "model._target_=toys.Chatty", f"model.trace={tmp_path}/t")
    settings += ["batch.size=3", "~data.val", sets, "eval.metric=b/accuracy", "log.every_steps=1"]
    stop = "hooks.stop._target_=toys.StopAtSave"
    run = train(tmp_path / "run", *settings, stop, "checkpoint.every_steps=3", ranks=2)
    assert (run.summary["step"], run.summary["reason"]) == (3, "the hook stop")
    for line in run.steps:
        ids = [
            i
            for entry in traced(tmp_path / "t")
            if entry["step"] == line["step"]
            for i in entry["ids"]
        ]
        even = [i for i in ids if i % 2 == 0]
        assert line["mean_id"] == sum(ids) / 6
        assert line["mean_even_id"] == (sum(even) / len(even) if even else None)
    val = run.summary["val"]
    assert [val[key] for key in ("a/examples", "a/mean_id", "b/mean_even_id")] == [5, 2, 4]
    assert run.summary["best"] == {"step": 3, "b/accuracy": val["b/accuracy"]}


@pytest.mark.launches
def test_own_script_trains_twice_under_horovodrun(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import hvdtrain, toys\n"
        "class Data(toys.Pictures): pass\n"
        "if __name__ == '__main__':\n"
        "    nodes = {'model': {'_target_': toys.ConvNet}, 'data.train': {'_target_': Data}}\n"
        "    for optim in ('sgd', 'adam'):\n"
        "        config = {**nodes, 'optim': optim, 'train': {'epochs': 2}, 'run.dir': optim}\n"
        "        assert hvdtrain.train(config, ['loader.workers=1'])['step'] == 4\n"
        "    hvdtrain.train({'train': {'epocs': 2}})\n"
    )
    words = ["horovodrun", "-np", 2, sys.executable, "mine.py"]
    execute(words, cwd=tmp_path, env={"PYTHONPATH": f"{TESTS}:{TESTS.parent}"}).refused(
        "train.epochs?"
    )
    assert [Run(tmp_path / name).summary["world_size"] for name in ("sgd", "adam")] == [2, 2]
    assert Run(tmp_path / "adam").config.optim._target_ == "torch.optim.Adam"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"train": {"_target_": "toys.Stream"}}}, "__len__ and __getitem__"),
        ({"model": {"_target_": nn.ReLU}}, "model=supervised"),
        ({"model": nn.ReLU()}, "config.model is a ReLU"),
        ({"hooks.a._target_": "toys.Misspelt"}, "Did you mean on_evaluation"),
    ],
)
def test_usual_mistakes_are_refused_with_the_remedy(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        fit(tmp_path, **changes)


def test_mean_in_place_of_a_sum_gets_one_warning(tmp_path):
    settings = toy("pictures", "model._target_=toys.Averaging", "train.epochs=2")
    assert train(tmp_path, *settings, ranks=2).result.stderr.count("seems to return a mean") == 1


@pytest.mark.slow
def test_activation_checkpointing_gives_the_same_weights(tmp_path):
    plain, recomputed = (
        fit(tmp_path / name, f"model._target_=toys.{name}") for name in ("ConvNet", "Recomputing")
    )
    assert plain.sha == recomputed.sha


@pytest.mark.slow
def test_batches_of_any_nesting_reach_the_device():
    from transformers import BatchEncoding

    pair = collections.namedtuple("Pair", "left right")
    box = dataclasses.make_dataclass("Box", ["inner", "name"], frozen=True)
    one = torch.ones(1)
    batch = {"a": [pair(one, 3), (box(BatchEncoding({"ids": one}), "text"),)], "b": one}
    moved = to_device(batch, torch.device("meta"))
    (first, (second,)), original = moved["a"], batch["a"][1][0]
    assert all(tensor.is_meta for tensor in (first.left, second.inner.ids, moved["b"]))
    assert (first.right, second.name, type(second.inner)) == (3, "text", BatchEncoding)
    assert not original.inner.ids.is_meta

    kept = ["b", "a.0.left", "a.1.0.inner.ids"]
    check_fields(batch, kept)
    moved = to_device(batch | {"c": one}, torch.device("meta"), kept)
    assert moved["b"] is moved["a"][0].left is moved["a"][1][0].inner.ids is one
    assert moved["c"].is_meta
    with pytest.raises(UsageError, match=r"names a\.0\.lift, .* are a\.0\.left, a\.0\.right"):
        check_fields(batch, ["a.0.lift"])


@pytest.mark.launches
def test_script_without_a_main_guard_is_told_of_it_by_its_loader_workers(tmp_path):
    (tmp_path / "script.py").write_text("import hvdtrain\nhvdtrain.train({'loader.workers': 1})\n")
    result = execute([sys.executable, "script.py"], cwd=tmp_path)
    assert result.status == 1 and "under `if __name__ ==" in result.stderr, result.output
    assert "UsageError: A loader worker exited as it started" in result.stderr
    assert result.stderr.count("Each loader worker imports") == 1


@pytest.mark.parametrize(
    ("criterion", "target"),
    [
        (lambda: nn.CrossEntropyLoss(), torch.tensor([0, 1, 2, 1, -100, 0, 2])),
        (
            lambda: nn.CrossEntropyLoss(torch.tensor([1.0, 5, 2])),
            torch.tensor([0, 1, -100, 1, 1, 0, 2]),
        ),
        (lambda: nn.CrossEntropyLoss(), torch.eye(7, 3) * 0.7 + 0.1),
        (lambda: nn.MSELoss(), torch.eye(7, 3)),
        (lambda: nn.BCEWithLogitsLoss(), torch.eye(7, 3)),
        (lambda: nn.KLDivLoss(reduction="batchmean"), torch.eye(7, 3) + 0.1),
        (lambda: functional.l1_loss, torch.eye(7, 3)),
    ],
)
def test_supervised_sums_add_up_to_the_criterions_own_mean(criterion, target):
    module, inputs = nn.Linear(4, 3), torch.randn(7, 4)
    task = Supervised(module, criterion())
    parts = [
        task.loss((inputs[:2], target[:2])),
        task.loss({"x": inputs[2:], "target": target[2:]}),
    ]
    losses, counts = zip(*parts, strict=True)
    torch.testing.assert_close(sum(losses) / sum(counts), criterion()(module(inputs), target))
    assert list(task.state_dict()) == ["weight", "bias"]


def test_any_module_trains_from_yaml_with_groups_and_frozen_layers(tmp_path):
    layers = [{"_target_": "torch.nn.Flatten"}]
    layers += [
        {"_target_": "torch.nn.Linear", "_args_": pair} for pair in ([64, 32], [32, 32], [32, 10])
    ]
    model = {"module": {"_target_": "torch.nn.Sequential", "_args_": layers}, "freeze": ["1"]}
    model["groups"] = [{"params": ["2.w*"], "lr": 0.0}]
    settings = {
        "model": "supervised",
        **{f"model.{k}": v for k, v in model.items()},
        "train.epochs": 3,
    }
    summary = package.train({**settings, "run.dir": tmp_path, "cluster.threads": 1})
    assert summary["val"]["accuracy"] > 0.7
    first, last = (layout.read(path).weights for path in Run(tmp_path).checkpoints[::2])
    assert [name for name in sorted(last) if first[name].equal(last[name])] == [
        "1.bias",
        "1.weight",
        "2.weight",
    ]


def test_moving_average_follows_its_formula_and_is_what_is_evaluated(tmp_path):
    val = {"data.val": {"_target_": "toys.Pictures", "count": 11}}
    run = fit(tmp_path, "train.ema_decay=0.3", "checkpoint.keep_every=1", **val)
    states = [layout.read(path).unpack() for path in run.checkpoints]
    name = "layers.5.weight"
    for step, ((_, before), (weights, after)) in enumerate(itertools.pairwise(states), 2):
        decay = min(0.3, step / (step + 9))
        expected = decay * before["average"][name] + (1 - decay) * weights[name]
        torch.testing.assert_close(after["average"][name], expected)
    averaged, raw = (
        json.loads(hvdtrain("eval", tmp_path, *flag).stdout) for flag in ([], ["--no-ema"])
    )
    assert averaged == run.summary["val"] != raw


def start_from(model, path, **more):
    load_starting_weights(FrozenBase.of(model, ALONE), TrainConfig(init_from=str(path), **more))


def test_starting_weights_come_from_a_run_and_reach_every_rank(tmp_path):
    source = fit(tmp_path / "source")
    settings = toy("pictures", f"train.init_from={source.path}", "optim.lr=0", "train.max_steps=1")
    run = train(tmp_path / "run", *settings, ranks=2)
    assert run.weights["layers.5.weight"].equal(source.weights["layers.5.weight"])


def test_starting_weights_that_do_not_match_are_listed_and_a_new_head_allowed(tmp_path):
    file, given = tmp_path / "weights.safetensors", ConvNet().layers
    given[5] = nn.Linear(128, 7)
    save_file({k: v.contiguous() for k, v in given.state_dict().items()}, file)
    model = ConvNet()
    head = model.layers[5].weight.clone()
    with pytest.raises(
        SharedError, match=r"layers.5.weight is \[7, 128\] there(.|\n)*init_new=\[layers.5\]"
    ):
        start_from(model, file)
    start_from(model, file, init_new=["layers.5"])
    assert model.layers[0].weight.equal(given[0].weight) and model.layers[5].weight.equal(head)


def test_starting_weights_may_hold_tied_ones_once_but_may_not_be_a_pickle(tmp_path):
    state = {k: v + 1 for k, v in LanguageModel().state_dict().items() if k != "output.weight"}
    save_file(state, tmp_path / "model.safetensors")
    start_from(model := LanguageModel(), tmp_path)
    assert model.output.weight.equal(state["embedding.weight"])
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(SharedError, match="Pickles are never loaded"):
        start_from(model, tmp_path / "model.pt")


def test_weight_noise_moves_the_gradient_and_leaves_no_trace_in_the_weights(tmp_path):
    still = ["train.max_steps=3", "optim.lr=0", "log.every_steps=1", "data.val=null"]
    noise = ["train.weight_noise=0.5", "train.weight_noise_from=2"]
    plain, noisy = (
        train(tmp_path / name, *toy("sentences", *still, *more))
        for name, more in (("plain", []), ("noisy", noise))
    )
    same = [a["loss"] == b["loss"] for a, b in zip(plain.steps, noisy.steps, strict=True)]
    assert same == [True, True, False] and plain.sha == noisy.sha


def test_a_gradient_over_skip_norm_is_skipped_until_there_are_too_many(tmp_path):
    settings = toy("pictures", "optim.skip_norm=1e-6", "train.max_bad_steps=2")
    result = hvdtrain(*settings, f"run.dir={tmp_path}")
    result.refused("2 steps in a row had a gradient norm over optim.skip_norm", status=1)


def test_a_layer_frozen_in_mid_run_stops_moving(tmp_path):
    settings = toy("pictures", "hooks.freeze._target_=toys.Freeze", "checkpoint.keep_every=1")
    checkpoints = train(tmp_path, *settings, "train.max_steps=3").checkpoints
    first, *_, last = (layout.read(folder).weights for folder in checkpoints)
    assert first["layers.0.weight"].equal(last["layers.0.weight"])
    assert not first["layers.5.weight"].equal(last["layers.5.weight"])


def test_random_split_does_not_overlap_and_another_seed_is_warned_of(tmp_path):
    parts = enumerate(("train", "val"))
    sets = [f"data.{name}={{_target_:toys.split_pictures,part:{n}}}" for n, name in parts]
    settings = toy("pictures", "~data.val.count", "~data.val.augment", *sets, "train.epochs=2")
    assert "No findings" in hvdtrain("check", *settings).stdout
    run = train(tmp_path, *settings, "train.stop_after=1", ranks=2)
    warning = "trained with seed=0. If your datasets split"
    assert warning not in hvdtrain("eval", run.path).output
    assert warning in hvdtrain("eval", run.path, "seed=1").stderr
    resumed = train(tmp_path, *settings, "seed=1", "run.allow_changes=[seed]")
    assert warning in resumed.result.output
