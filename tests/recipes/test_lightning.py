"""`model=lightning` gives the results of Lightning's own Trainer, on any number of ranks."""

import functools
import json
import sys

import lightning
import lightning_modules as modules
import pytest
import pytorch_lightning
import torch
from blockwise import COMPILED, seen
from harness import TESTS, execute, hvdtrain, train
from safetensors.torch import load_file, save_file

DATA = {"Classifier": "Points", "Autoencoder": None, "Distiller": "Sentences"}
TRAINING = ("train/", "epoch_loss", "loss", "lr")
pytestmark = pytest.mark.filterwarnings("ignore")


def chosen(name, size=16, shuffle=False):
    data = "data.module" if DATA[name] else "model.module"
    words = ["model=lightning", f"model.module._target_=lightning_modules.{name}", "data=lightning"]
    words += [f"data.module._target_=lightning_modules.{DATA[name]}"] * bool(DATA[name])
    words += [f"{data}.batch_size={size}", f"{data}.shuffle={shuffle}"]
    return [*words, f"batch.size={size}", f"batch.shuffle={shuffle}", "log.every_steps=1"]


@functools.cache
def by_lightning(name):
    """Return the weights before and after five steps, and the figures on the way."""
    package = pytorch_lightning if name == "Autoencoder" else lightning
    seen = {"losses": [], "val": [], "epochs": []}

    class Watcher(package.Callback):
        def on_train_start(self, trainer, module):
            seen["start"] = {key: value.clone() for key, value in module.state_dict().items()}

        def on_train_batch_end(self, trainer, module, outputs, *_):
            seen["losses"].append(outputs["loss"].item())

        def on_validation_end(self, trainer, module):
            figures = trainer.callback_metrics.items()
            seen["val"].append({k: v.item() for k, v in figures if not k.startswith(TRAINING)})

        def on_train_epoch_start(self, trainer, module):
            seen["epochs"].append({k: v.item() for k, v in trainer.callback_metrics.items()})

    torch.manual_seed(0)
    module, data = getattr(modules, name)(), DATA[name] and getattr(modules, DATA[name])()
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "logger"), False)
    trainer = package.Trainer(
        accelerator="cpu", max_steps=5, num_sanity_val_steps=0, callbacks=Watcher(), **quiet
    )
    trainer.fit(module, datamodule=data)
    (last, *others) = trainer.validate(module, datamodule=data, verbose=False)
    seen["val"][-1] = functools.reduce(dict.__or__, others, last)
    return {**seen, "end": module.state_dict()}


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("name", DATA)
def test_five_steps_match_lightnings_trainer(tmp_path, name, ranks):
    due = by_lightning(name)
    save_file(due["start"], start := tmp_path / "start.safetensors")
    words = [*chosen(name, 16 // (ranks or 1)), "train.max_steps=5", f"train.init_from={start}"]
    run = train(tmp_path / "run", *words, ranks=ranks)
    assert "Warning" not in run.result.output
    torch.testing.assert_close(run.weights, dict(due["end"]), rtol=0, atol=2e-6)
    assert [line["loss"] for line in run.steps] == pytest.approx(due["losses"], abs=2e-6)
    evaluations = [line["val"] for line in run.lines if "val" in line]
    assert len(evaluations) == 3
    for scores, figures in zip(evaluations, due["val"], strict=True):
        assert set(scores) == {*figures, "loss", "examples"}
        assert {key: scores[key] for key in figures} == pytest.approx(figures, rel=2e-6)
        assert scores["loss"] == next(
            v for key, v in scores.items() if "val" in key and "loss" in key
        )
    if name == "Classifier":
        for key in ("train/loss_epoch", "train/acc_epoch", "train/acc_step"):
            assert run.steps[3][key] == pytest.approx(due["epochs"][2][key])
    elif name == "Autoencoder":
        assert run.steps[4]["epoch_loss"] == pytest.approx(due["epochs"][2]["epoch_loss"])
        assert [line["lr"] for line in run.steps] == [0.2] * 4 + [0.1]
    else:
        assert all(line["module/lr"] == pytest.approx(line["lr/0"]) for line in run.steps)


@pytest.mark.parametrize("name", DATA)
def test_one_result_on_any_ranks_and_across_a_resume(tmp_path, name):
    # Seven microbatches make steps of 3, 2 and 2, so the third rank is without work in some.
    words = [*chosen(name, 5, shuffle=True), "batch.per_step=3", "train.epochs=3"]
    words += ["train.exact=true"]
    if name == "Classifier":
        words += ["model.module.dropout=0.3", "data.module.split_seed=null"]
    one = train(tmp_path / "one", *words)
    train(tmp_path / "moved", *words, "train.stop_after=4", ranks=3)
    train(tmp_path / "moved", *words, "train.stop_after=6", ranks=2)
    moved = train(tmp_path / "moved", *words, ranks=3)
    assert moved.sha == one.sha

    def figures(run):
        lines = (line.get("val", line).items() for line in run.lines)
        return [{k: v for k, v in line if k not in ("time", "speed")} for line in lines]

    assert figures(moved) == figures(one)


def test_a_sharded_optimizer_gives_the_same_weights(tmp_path):
    words = [*chosen("Classifier", 8), "batch.per_step=2", "train.max_steps=5", "train.exact=true"]
    whole = train(tmp_path / "whole", *words)
    words.append("train.shard=optimizer")
    train(tmp_path / "sharded", *words, "train.stop_after=3", ranks=2)
    assert train(tmp_path / "sharded", *words, ranks=2).sha == whole.sha
    words += ["train.shard=weights", f"run.dir={tmp_path}/weights"]
    hvdtrain(*words, ranks=2).refused("train.shard")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(tmp_path, precision):
    due = by_lightning("Classifier")
    save_file(due["start"], start := tmp_path / "start.safetensors")
    words = [*chosen("Classifier"), "train.max_steps=5", f"train.init_from={start}"]
    run = train(tmp_path / "run", *words, f"train.precision={precision}")
    losses = [line["loss"] for line in run.steps]
    assert losses != pytest.approx(due["losses"], abs=1e-6)
    assert losses == pytest.approx(due["losses"], rel=0.02)
    assert run.summary["val"]["loss"] == pytest.approx(due["val"][-1]["val/loss"], rel=0.02)


@pytest.mark.parametrize("name", DATA)
def test_check_finds_nothing(name):
    result = hvdtrain(
        "check", *chosen(name), "data.module.split_seed=null" if name == "Classifier" else "seed=0"
    )
    assert result.status == 0 and "No findings" in result.output, result.output


def test_the_rehearsal_leaves_no_trace(tmp_path):
    words = [*chosen("Classifier"), "train.epochs=1", "model.module.lr=3"]
    rehearsed = train(tmp_path / "rehearsed", *words)
    assert rehearsed.summary["val"]["val/best"] == pytest.approx(rehearsed.summary["val"]["loss"])
    plain = train(tmp_path / "plain", *words, "eval.rehearse=false")
    assert (rehearsed.sha, rehearsed.summary["val"]) == (plain.sha, plain.summary["val"])


def test_an_early_stop_ends_each_epoch_once(tmp_path):
    run = train(tmp_path, *chosen("Autoencoder"), "eval.target=9", "eval.every_steps=4")
    assert run.summary["step"] == 4 and run.result.output.count("epoch_loss") == 2


def test_the_example_trains_predicts_and_exports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := TESTS.parent / "examples" / "lightning")
    assert len((folder / "moons.py").read_text().splitlines()) < 80
    words = ["model=lightning", "model.module._target_=moons.Classifier", "train.epochs=5"]
    run = train(tmp_path / "run", *words, "data=lightning", "data.module._target_=moons.Moons")
    assert run.summary["val"]["val_acc"] > 0.9 and "Warning" not in run.result.output
    assert json.loads(hvdtrain("eval", run.path).stdout) == run.summary["val"]
    fewer = hvdtrain("eval", run.path, "data.module.count=100")
    assert json.loads(fewer.stdout)["examples"] == 20
    chances = list(map(float, hvdtrain("predict", run.path).stdout.split()))
    assert len(chances) == 200 and 0 <= min(chances) < 0.1 < 0.9 < max(chances) <= 1
    assert hvdtrain("export", run.path, tmp_path / "export").status == 0
    module = sys.modules["moons"].Classifier()
    module.load_state_dict(load_file(tmp_path / "export" / "model.safetensors"))
    torch.testing.assert_close(dict(module.state_dict()), run.weights)


@pytest.mark.launches
def test_hvdtrain_does_not_import_lightning():
    code = "import sys, hvdtrain.cli.assembly, hvdtrain.recipes.supervised"
    code += ", hvdtrain.recipes.lightning; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = execute([sys.executable, "-c", code]).stdout.split()
    assert "hvdtrain" in loaded
    assert not {"lightning", "pytorch_lightning", "torchmetrics"}.intersection(loaded)


@pytest.mark.parametrize(("name", "graphs_run"), [("Deep", 3), ("Classifier", 1)])
def test_compiled_module_trains_as_a_plain_one(tmp_path, name, graphs_run):
    words = [*chosen("Classifier"), f"model.module._target_=lightning_modules.{name}"]
    words += ["train.max_steps=3", "data.val=null"]
    plain, compiled = train(tmp_path / "a", *words), train(tmp_path / "b", *words, *COMPILED)
    assert ("3 x Residual" in compiled.result.stdout) == (name == "Deep")
    assert seen(compiled)["step 2"].count("backward") >= graphs_run
    torch.testing.assert_close(compiled.weights, plain.weights)
