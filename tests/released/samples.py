"""The stored runs and curves, and what is asked of them. A change here needs generate.py again."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from released import corpora
from released.record import json_lines, output

ON_CPU = ["cluster.device=cpu", "cluster.threads=1"]
QUIET = [*ON_CPU, "log.tensorboard=false", "log.every_steps=1"]


def words(model="Net"):
    """Return the overrides that put program.py in place of the default model and data."""
    settings = ["~model.depth", f"model._target_=released.program.{model}"]
    for name, count, seed in (("train", 96, 1), ("val", 12, 2)):
        settings += [f"~data.{name}.split", f"data.{name}._target_=released.program.Words"]
        settings += [f"data.{name}.count={count}", f"data.{name}.seed={seed}"]
    return settings


def toy(settings, model="Net"):
    return [*words(model), *settings.split()]


@dataclass
class Sample:
    """A run that is paused after `step` on `ranks` ranks, and resumed on `resumed_on`."""

    step: int
    settings: list[str]
    corpus: Callable = corpora.none
    ranks: int | None = None
    resumed_on: int | None = None
    exported: bool = False


def tiny(experiment, settings):
    common = "train.max_steps=200 eval.every_steps=125 checkpoint.every_steps=120"
    return [f"experiment={experiment}", *common.split(), *settings.split()]


SAMPLES = {
    # Mid-epoch, with a schedule that follows the examples seen. The step keeps its three parts.
    "ring": Sample(
        7,
        toy("batch.max_tokens=48 batch.shard_window=3 train.epochs=4"),
        ranks=3,
    ),
    # generate.py deletes the alphabet's file after the pause, so only the metadata has it.
    "average": Sample(
        8,
        toy(
            "optim=adamw optim.lr=0.05 optim.clip_norm=0.5 optim.decay_norms_and_biases=false "
            "batch.bucket_bounds=[4,8] batch.bucket_sizes=[12,6] train.max_steps=20 seed=5 "
            "train.ema_decay=0.9 train.weight_noise=0.01 eval.every_steps=3 "
            "checkpoint.keep_last=2 data.train.alphabet_file=alphabet.txt"
        ),
        exported=True,
    ),
    # The layers are frozen at the pause, and wake two steps later.
    "hooks": Sample(
        6,
        toy(
            "optim=adam optim.lr=0.05 batch.size=8 batch.per_step=2 train.exact=true "
            "train.max_steps=20 hooks.kept._target_=released.program.Keepsakes "
            "hooks.rest._target_=released.program.Rest hooks.rest.start=3 hooks.rest.steps=5"
        ),
    ),
    # Three overflows bring the scale to 16. It doubles at step 1,003, and overflows again.
    "loss_scale": Sample(
        1001,
        toy(
            "train.precision=fp16 batch.size=8 train.max_steps=2000 schedule.shape=constant "
            "optim.weight_decay=0.05 eval.every_steps=1005 checkpoint.every_steps=2000",
            "Steep",
        ),
    ),
    "fp16": Sample(
        6,
        toy("sync=fp16 batch.size=8 train.max_steps=20 optim.lr=0.005", "Faint"),
        ranks=3,
        resumed_on=3,
    ),
    "local": Sample(
        6,
        toy("sync=local sync.local_steps=2 batch.size=8 train.max_steps=20"),
        ranks=3,
        resumed_on=3,
    ),
    "gnmt": Sample(
        120,
        tiny(
            "gnmt_small",
            "model.width=8 model.dropout=0 model.beam=2 data.train.pieces=50 batch.max_tokens=200 "
            "batch.size=null optim.lr=0.05 schedule.warmup_steps=5",
        ),
        corpora.pairs,
        exported=True,
    ),
    "las": Sample(
        120,
        tiny(
            "las_small",
            "model.width=6 model.channels=2 model.embedding=4 model.attention=4 model.beam=2 "
            "data.train.features.bins=12 data.train.spec_augment.frequency_width=2 "
            "batch.max_seconds=4 optim.lr=0.05",
        ),
        corpora.speech,
        exported=True,
    ),
    "mmi": Sample(
        120,
        tiny(
            "mmi_small",
            "model.width=6 model.dropout=0 data.train.features.bins=12 "
            "data.train.spec_augment.frequency_width=2 batch.max_seconds=4 optim.lr=0.05",
        ),
        corpora.speech,
        exported=True,
    ),
}

CURVES = {
    "default": ([], corpora.none),
    "gnmt_small": (["experiment=gnmt_small"], corpora.pairs),
    "las_small": (["experiment=las_small"], corpora.speech),
    # At its own rate, another processor's rounding grows to 1% of the loss within ten steps.
    "mmi_small": (["experiment=mmi_small", "optim.lr=2e-4"], corpora.speech),
}


def _history(run, names, after=0):
    lines = json_lines((run / "metrics.jsonl").read_text())
    return [
        {name: line[name] for name in ("step", *names) if name in line}
        for line in lines
        if line["step"] > after and any(name in line for name in names)
    ]


def _scores(scores):
    # BLEU's signature names sacrebleu's version.
    return {name: value for name, value in scores.items() if name != "signature"}


def curve(hvdtrain, folder, name):
    settings, corpus = CURVES[name]
    settings = [*settings, *corpus(folder)[0], *QUIET, "train.max_steps=16", "data.val=null"]
    output(hvdtrain, *settings, f"run.dir={folder}/run")
    return _history(folder / "run", ("epoch", "loss", "lr", "grad_norm", "examples"))


def pause(hvdtrain, folder, name):
    """Write a sample into `folder`/run."""
    sample = SAMPLES[name]
    settings = [*sample.settings, *sample.corpus(folder)[0], *QUIET, f"run.dir={folder}/run"]
    settings += [f"train.stop_after={sample.step}", f"log.every_steps={sample.step // 4}"]
    few = [] if name == "average" else ["checkpoint.keep_last=1", "checkpoint.keep_best=0"]
    output(hvdtrain, *settings, *few, ranks=sample.ranks)


def next_steps(hvdtrain, folder, release, name):
    """Resume a copy of a sample for five steps, by the command that started it."""
    sample, run = SAMPLES[name], shutil.copytree(release / name / "run", folder / "run")
    settings = [*sample.settings, *sample.corpus(folder)[0], *QUIET, f"run.dir={run}"]
    output(hvdtrain, *settings, f"train.stop_after={sample.step + 5}", ranks=sample.resumed_on)
    summary = json.loads((run / "summary.json").read_text())
    names = ("epoch", "loss", "lr", "examples", "loss_scale", "skipped")
    return {
        "steps": _history(run, names, sample.step),
        "val": [{**line, "val": _scores(line["val"])} for line in _history(run, ["val"])],
        "summary": {key: summary[key] for key in ("status", "best", "skipped_steps", "per_step")},
    }


def results(hvdtrain, folder, release, name):
    """Score a sample's export and predict with it, far from its training data."""
    export, (paths, inputs) = release / name / "export", SAMPLES[name].corpus(folder)
    val, inputs = paths[1:], [folder / file for file in inputs]
    scores = output(hvdtrain, "eval", export, *val, *ON_CPU, "--output", folder / "reports")
    lines = json_lines(output(hvdtrain, "predict", export, *inputs, *ON_CPU, "--json"))
    return {
        "scores": _scores(json.loads(scores)),
        "reports": {file.name: True for file in sorted(folder.glob("reports/*"))},
        "predictions": [{**line, "example": Path(line["example"]).name} for line in lines],
    }


def choices(hvdtrain, folder, release):
    """Score the weights that each flag picks from a run."""
    flags = ("--no-ema", "--checkpoint best", "--checkpoint 6 --no-ema", "--average 2")
    run = release / "average/run"
    return {f: json.loads(output(hvdtrain, "eval", run, *ON_CPU, *f.split())) for f in flags}


def first_losses(hvdtrain, folder, release):
    """Start a new run from each form of a sample's weights."""
    losses = {}
    for number, form in enumerate(("run", "export", "run/checkpoints/step-00000006")):
        run, start = folder / str(number), f"train.init_from={release}/average/{form}"
        output(hvdtrain, *toy("train.max_steps=1"), *QUIET, start, f"run.dir={run}")
        losses[form] = _history(run, ["loss"])
    return losses
