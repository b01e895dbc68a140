"""Take a recipe through its life on the stand-in GPU, and compare it with the CPU."""

import json
import shutil
import sys

import launches
import torch
from harness import LAUNCHERS, TESTS, Run, execute
from PIL import Image
from safetensors.torch import load_file
from speech_writers import kaldi_folder
from strangers import waits_in_step

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.launch.attempt import untagged

EXACT = ["train.exact=true", "batch.per_step=2", "train.max_steps=4", "eval.every_steps=4"]
EXACT += ["checkpoint.every_steps=4", "checkpoint.keep_last=1"]


def digits(folder):
    Image.new("L", (8, 8), 90).save(folder / "grey.png")
    return [], [f"{folder}/grey.png"]


def gnmt_small(folder):
    pairs = [("one two three", "eins zwei drei"), ("two", "zwei"), ("three one", "drei eins")]
    (folder / "a.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in pairs * 6))
    (folder / "a.en").write_text("one three\ntwo\n")
    paths = [f"data.{split}.path={folder}/a.tsv" for split in ("train", "val")]
    settings = ["experiment=gnmt_small", "model.dropout=0", "batch.size=4"]
    return [*settings, *paths, "model.beam=2"], [f"{folder}/a.en"]


def las_small(folder, experiment="las_small"):
    kaldi_folder(folder / "train", 16)
    kaldi_folder(folder / "val", 3, seed=1)
    paths = [f"data.{split}.path={folder}/{split}" for split in ("train", "val")]
    settings = [f"experiment={experiment}", "batch.max_seconds=2", *paths]
    return settings, [f"{folder}/val/u000.wav", f"{folder}/val/u001.wav"]


def mmi_small(folder):
    settings, inputs = las_small(folder, "mmi_small")
    return [*settings, "model.dropout=0"], inputs


def forecasts(folder, model):
    """The Hugging Face example's own config, with `model` in it."""
    example = TESTS.parent / "examples/huggingface"
    settings = ["experiment=forecasts", f"model.name={model}", "model.generation.max_new_tokens=3"]
    settings += [f"data.{split}.path={example}/{split}.txt" for split in ("train", "val")]
    settings += [f"model.options.{part}_pdrop=0" for part in ("resid", "embd", "attn")]
    (folder / "prompts.txt").write_text("Friday:\nMonday: showery. Wind\n")
    return settings, [f"{folder}/prompts.txt"], str(example / "conf")


def live_as_on_the_cpu(root, **recipes):
    """Train, pause, resume, evaluate, predict and export each recipe, on one rank and on two."""
    plans = {}
    for name, recipe in recipes.items():
        (root / name).mkdir()
        plans[root / name] = _live_on_the_cpu(root / name, *recipe(root / name))
    for ranks in (1, 2):
        placed = json.dumps([[f"{folder}/{ranks}", *plan] for folder, plan in plans.items()])
        words = [*LAUNCHERS["mpi"], ranks, sys.executable, "lifecycle.py", placed]
        result = execute(words, 900, env={"HF_HUB_OFFLINE": "1"})
        assert result.status == 0 and "Traceback" not in result.output, result.output
        assert result.output.count("each: Stand-in") == 4 * len(plans)
        assert result.stdout.count("resumes after step 1") == len(plans)
        scores = [line for line in untagged(result.stdout).splitlines() if line.startswith("{")]
        for folder, line in zip(plans, scores, strict=True):
            _compare(folder / str(ranks), folder, json.loads(line))
            shutil.rmtree(folder / str(ranks))


def _live_on_the_cpu(folder, settings, inputs, config_dir=None):
    """Leave the expected run and predictions in `folder`, and return the plan for the GPU."""
    settings = [*settings, *EXACT]
    hvdtrain.train({"run.dir": folder / "cpu"}, [*settings, "cluster.device=cpu"], config_dir)
    assert main(["predict", f"{folder}/cpu", *inputs, "--output", f"{folder}/predictions"]) == 0
    hooks = ["hooks.waits._target_=strangers.Waits", "hooks.traffic._target_=launches.Traffic"]
    return [*settings, *hooks], inputs, config_dir


def _compare(place, folder, scores):
    run, expected = Run(place / "run"), Run(folder / "cpu")
    assert run.sha == expected.sha, place
    assert waits_in_step(run.path, 3) == ["control.py"], place
    assert launches.in_step(run.path, 3)["unpinned"] == [], place
    assert scores == run.summary["val"] == expected.summary["val"], place
    predictions = (place / "predictions").read_text()
    assert predictions and predictions == (folder / "predictions").read_text(), place
    exported, weights = load_file(place / "export/model.safetensors"), expected.weights
    torch.testing.assert_close(exported, {k: weights[k] for k in exported}, rtol=0, atol=0)
