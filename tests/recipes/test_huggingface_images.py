"""A transformers image model on the image datasets sees what its own processor would give it."""

import json
import logging

import numpy as np
import pytest
import torch
import transformers
from harness import hvdtrain, train
from PIL import Image
from tiny_transformers import named, save_model, whole

from hvdtrain.recipes.huggingface import HuggingFace, ProcessorCrop
from hvdtrain.recipes.image import ImageFolder

KIND, CLASSES = "image_classification", ["sun", "fog", "rain"]
SIZE, LEVELS = (
    {"height": 16, "width": 16},
    {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.5, 0.3, 1]},
)

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hvdtrain"), "propagate", True)
    caplog.set_level(logging.INFO, "hvdtrain")
    return caplog


def save_vit(folder, processor="ViT", **settings):
    model = save_model(folder, "vit", KIND, **named(*CLASSES))
    settings = {"image_processor_type": f"{processor}ImageProcessor", **settings}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return model, transformers.AutoImageProcessor.from_pretrained(folder)


def write_images(folder, shape):
    """Return the files, which are in the order of their sorted class names."""
    draw, files = np.random.default_rng(0), []
    for name in sorted(CLASSES):
        (folder / name).mkdir(parents=True)
        files.append(folder / name / "a.png")
        Image.fromarray(draw.integers(30, 220, shape, np.uint8)).save(files[-1])
    return files


def processed(processor, files):
    images = [Image.open(file).convert("RGB") for file in files]
    return processor(images, return_tensors="pt").pixel_values


def pixels_seen(folder, data):
    task, seen = HuggingFace(str(folder), KIND, **data.metadata()).eval(), []
    task.model.register_forward_pre_hook(lambda *call: seen.append(call[2]), with_kwargs=True)
    task.loss(whole(data))
    return seen[0]["pixel_values"]


@torch.no_grad()
def test_a_vit_on_an_image_folder_scores_and_predicts_as_with_its_own_processor(tmp_path):
    model, processor = save_vit(tmp_path / "vit", size=SIZE, **LEVELS)
    write_images(tmp_path / "train", (16, 16, 3))
    files = write_images(tmp_path / "val", (16, 16, 3))
    settings = ["model=huggingface", f"model.name={tmp_path}/vit", f"model.kind={KIND}"]
    settings += ["data=image_folder", f"data.root={tmp_path}", "optim.lr=1e-9"]
    with torch.enable_grad():
        run = train(tmp_path / "run", *settings)
    labels = torch.tensor([CLASSES.index(name) for name in sorted(CLASSES)])
    alone = [
        model(processed(processor, [f]), labels=n[None]).loss
        for f, n in zip(files, labels, strict=True)
    ]
    assert run.summary["val"]["loss"] == pytest.approx(np.mean(alone), rel=1e-5)
    assert "mean [0.2,0.5,0.7] and std [0.5,0.3,1]" in run.result.output

    assert hvdtrain("export", run.path, tmp_path / "export").status == 0
    photos = write_images(tmp_path / "photos", (70, 110, 3))
    answers = hvdtrain("predict", tmp_path / "export", *photos, "--json")
    for line, photo in zip(answers.stdout.splitlines(), photos, strict=True):
        chance, number = model(processed(processor, [photo])).logits[0].softmax(0).max(0)
        expected = {"label": CLASSES[number], "probability": pytest.approx(chance.item(), abs=1e-5)}
        assert json.loads(line)["prediction"] == expected, answers.output


@pytest.mark.parametrize(
    ("processor", "settings", "shape", "keys"),
    [
        ("ViT", {"size": SIZE, **LEVELS}, (16, 16, 3), {"as_bytes": True}),
        ("ViT", {"size": SIZE, **LEVELS}, (8, 8), {}),
        ("ViT", {"size": SIZE, "resample": 3, **LEVELS}, (40, 40, 3), {}),
        ("MobileViT", {"size": {"shortest_edge": 20}, "crop_size": SIZE}, (70, 110, 3), None),
    ],
)
def test_bytes_grey_other_sizes_and_bgr_come_as_from_the_processor(
    tmp_path, processor, settings, shape, keys
):
    _, processor = save_vit(tmp_path / "vit", processor, **settings)
    files = write_images(tmp_path / "images", shape)
    data = ImageFolder(str(tmp_path / "images"), **keys or {})
    if keys is None:  # a validation set, which is cropped as the processor does it
        metadata = data.metadata()
        data = ImageFolder(str(tmp_path / "images"), transform=ProcessorCrop(str(tmp_path / "vit")))
        data.metadata = lambda: metadata
    # Pillow rounds to bytes after each of its two passes.
    seen, expected = pixels_seen(tmp_path / "vit", data), processed(processor, files)
    torch.testing.assert_close(seen, expected, atol=1.2 / 255 / 0.3, rtol=0)


def test_a_normalisation_that_the_config_chooses_stays_with_a_warning(tmp_path, said):
    save_vit(tmp_path / "vit", size=SIZE, **LEVELS)
    write_images(tmp_path / "images", (16, 16, 3))
    data = ImageFolder(str(tmp_path / "images"), mean=0.1, std=0.9)
    assert torch.equal(pixels_seen(tmp_path / "vit", data), whole(data)[0])
    assert (
        "processor is not used. To normalise as it does, set data.train.mean=[0.2,0.5,0.7]"
        in said.text
    )
