"""The guides' scripts turn files in a download's format into data that the recipes read."""

import io
import re

import numpy as np
import pytest
import tiny_chats
from harness import TESTS, train
from PIL import Image

from hvdtrain.recipes.image import ImageFolder
from hvdtrain.recipes.language import Chat

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    def run(page, name):
        text = (TESTS.parent / "docs" / page).read_text(encoding="utf-8")
        (script,) = re.findall(rf"(?s)```python\n# {re.escape(name)}\n(.*?)```", text)
        exec(script, {})

    monkeypatch.chdir(tmp_path)
    return run


def test_cifar10s_binary_files_become_class_folders_with_the_same_pixels(run_script, tmp_path):
    (source := tmp_path / "cifar-10-batches-bin").mkdir()
    (source / "batches.meta.txt").write_text("ship\ncat\n\n")
    images = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    # A label's byte, and then the red, green and blue planes.
    records = [
        bytes([label]) + b"".join(image[..., colour].tobytes() for colour in range(3))
        for label, image in enumerate(images)
    ]
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        (source / f"{name}.bin").write_bytes(b"".join(records))
    run_script("images.md", "make_cifar10.py")
    training, val = ImageFolder("cifar10/train"), ImageFolder("cifar10/val")
    assert (len(training), len(val), val.class_names()) == (4, 2, ["cat", "ship"])
    content, label = val.read(0)
    assert label == 0 and np.array_equal(Image.open(io.BytesIO(content)), images[1])


def test_the_imagenet_recipe_trains_on_kaggles_files_once_they_are_sorted(run_script, tmp_path):
    root, rows = tmp_path / "ILSVRC/Data/CLS-LOC", ["ImageId,PredictionString"]
    for number, synset in enumerate(["n01443537", "n01440764"], 1):
        name = f"ILSVRC2012_val_{number:08d}"
        rows.append(f"{name},{synset} 1 2 30 40 {synset} 5 6 70 80 ")
        for file in (root / f"train/{synset}/{synset}_1.JPEG", root / f"val/{name}.JPEG"):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (100, 80), (100 * number, 0, 0)).save(file)
    (tmp_path / "LOC_val_solution.csv").write_text("\n".join(rows) + "\n")
    run_script("images.md", "sort_imagenet.py")
    assert (root / "val/n01440764/ILSVRC2012_val_00000002.JPEG").exists()
    settings = ["experiment=imagenet_resnet50", "data=image_folder", f"data.root={root}"]
    run = train(tmp_path / "run", *settings, "model.width=16", "train.max_steps=1")
    assert run.summary["val"]["examples"] == 2


def test_the_guides_chats_are_read(run_script, tmp_path):
    run_script("language-models.md", "make_chats.py")
    tiny_chats.save(tmp_path / "model")
    assert [len(Chat(file, "model")) for file in ("train.jsonl", "val.jsonl")] == [20, 4]
