"""The full-size recipes take real steps, and load published weights."""

import math
import re
import shutil

import pytest
import shard_writers as write
import torch
from harness import hvdtrain, train

from hvdtrain.config.schema import TrainConfig
from hvdtrain.distributed.world import World
from hvdtrain.recipes.image import ResNet
from hvdtrain.recipes.image.pixels import Pixels
from hvdtrain.selftest import workloads
from hvdtrain.training.frozen_base import FrozenBase
from hvdtrain.training.layout import Layout
from hvdtrain.training.starting_weights import load_starting_weights

pytestmark = [pytest.mark.accept, pytest.mark.timeout(1800), pytest.mark.usefixtures("cache")]

STEPS = ["train.max_steps=3", "log.every_steps=1", "checkpoint.every_steps=9", "eval.every_steps=9"]


@pytest.fixture
def photographs(shared):
    return [
        f.read_bytes() for f in shared("images/jpeg-variety.tar.gz").glob("jpeg-variety/*/*.jp*g")
    ]


def took_steps(run, parameters):
    assert f"{parameters:,} parameters" in run.result.stdout
    assert len(run.steps) == 3 and all(0 < line["grad_norm"] < math.inf for line in run.steps)
    assert run.summary["skipped_steps"] == 0


@pytest.mark.parametrize(("depth", "parameters"), [(34, 21_797_672), (50, 25_557_032)])
def test_imagenet_recipe_takes_steps_on_two_ranks(photographs, tmp_path, depth, parameters):
    examples = [(image, 999 - number) for number, image in enumerate(photographs)]
    for name in ("train-00000-of-00001", "validation-00000-of-00001"):
        (tmp_path / name).write_bytes(write.tfrecord(examples, first_label=1))
    settings = [f"experiment=imagenet_resnet{depth}", f"data.root={tmp_path}", "batch.size=2"]
    run = train(tmp_path / "run", *settings, *STEPS, ranks=2, timeout=900)
    took_steps(run, parameters)
    assert {"accuracy", "top5"} < set(run.summary["val"])


def test_gnmt_takes_steps_on_two_ranks(tmp_path):
    (tmp_path / "vocab.bpe.32000").write_text(
        "".join(f"w{n}{'@@' * (n % 2)}\n" for n in range(32_313))
    )
    for stem in (
        "train.tok.clean.bpe.32000",
        "newstest_dev.tok.clean.bpe.32000",
        "newstest2014.tok.bpe.32000",
    ):
        (tmp_path / f"{stem}.en").write_text("w1@@ w2 w4\nw6 w8\n")
        (tmp_path / f"{stem}.de").write_text("w10 w3@@ w12\nw14\n")
    (tmp_path / "newstest2014.de").write_text("w10 w3w12\nw14\n")
    settings = ["experiment=gnmt", f"data.root={tmp_path}", "batch.size=1"]
    settings += ["schedule.warmup_from=1"]
    run = train(tmp_path / "run", *settings, *STEPS, ranks=2, timeout=900)
    took_steps(run, 160_665_150)
    assert run.steps[0]["token_loss"] == pytest.approx(10.6, abs=1)
    assert run.steps[-1]["loss"] < run.steps[0]["loss"]
    assert "tok:intl" in run.summary["val"]["test/signature"] and "dev/loss" in run.summary["val"]
    shutil.rmtree(run.path)


def test_timms_resnet50_gives_the_logits_of_an_independent_implementation(photographs):
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    file = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    ours = ResNet(1000, depth=50).eval()
    load_starting_weights(FrozenBase.of(ours, Layout(World())), TrainConfig(init_from=file))
    assert ours.state_dict().keys() == load_file(file).keys()

    def their_name(name):
        for pattern, replacement in (
            (r"^(conv|bn)1", r"resnet.embedder.embedder.\1"),
            (r"^layer(\d)\.", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers."),
            (r"\.(conv|bn)(\d)", lambda m: f".layer.{int(m[2]) - 1}.{m[1]}"),
            (r"downsample\.(\d)", lambda m: f"shortcut.{('conv', 'bn')[int(m[1])]}"),
            (r"\.conv\.", ".convolution."),
            (r"\.bn\.", ".normalization."),
            (r"^fc", "classifier.1"),
        ):
            name = re.sub(pattern, replacement, name)
        return name

    theirs = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    theirs.load_state_dict({their_name(name): value for name, value in load_file(file).items()})
    images = torch.stack(list(map(Pixels(224), photographs)))
    with torch.no_grad():
        logits, reference = ours(images), theirs.eval()(images.contiguous()).logits
    print(f"largest difference {(logits - reference).abs().max():.1e}")
    torch.testing.assert_close(logits, reference, atol=1e-3, rtol=0)
    assert 652 in logits.topk(5).indices  # Grace Hopper's military uniform


@pytest.mark.parametrize(
    ("experiment", "parameters"),
    [("grapheme", 132_119_804), ("wpm", 183_705_832), ("mmi", 11_641_500 + 501 * 87 + 86 * 88)],
)
def test_speech_recipe_takes_steps_on_two_ranks(shared, tmp_path, experiment, parameters):
    root, units = shared("speech/librispeech-sample.tar.gz") / "LibriSpeech", tmp_path / "units"
    settings = [f"experiment=librispeech_{experiment}", f"data.train.path={root}", "batch.size=1"]
    settings += [f"data.val.path={root}/dev-clean", "model.beam=2"]
    if experiment == "wpm":
        letters = ["<unk>", "<s>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz'"]
        units.write_text("\n".join([*letters, *map(str, range(16_328 - len(letters)))]))
    elif experiment == "mmi":
        texts = "".join(file.read_text() for file in root.rglob("*.txt"))
        entries = [
            [word, *(str(ord(c) % 84) for c in word)] for word in re.findall("[A-Z']+", texts)
        ]
        units.write_text("\n".join(map(" ".join, [*entries, ["ALL", *map(str, range(84))]])))
    settings += [f"model.units.path={units}"] * units.exists()
    run = train(tmp_path / "run", *settings, *STEPS, ranks=2, timeout=900)
    took_steps(run, parameters)
    assert run.summary["val"]["words"] > 10
    shutil.rmtree(run.path)


@pytest.mark.parametrize("name", workloads.FULL_SIZE)
def test_check_raises_no_false_alarm(name):
    overrides = workloads.full_size(name, ranks=1, on_gpu=False, steps=4).overrides
    result = hvdtrain("check", *overrides, timeout=1500)
    assert result.status == 0 and "No findings" in result.stdout, result.output
