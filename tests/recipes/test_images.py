import io
import json
import shutil

import numpy as np
import pytest
import torch
from harness import hvdtrain, train
from PIL import Image

from hvdtrain import UsageError
from hvdtrain.recipes.image import ImageFolder, ResNet
from hvdtrain.recipes.image.pixels import Pixels

pytestmark = pytest.mark.usefixtures("cache")


def encoded(colour, size=(12, 12), mode="RGB", kind="PNG"):
    content = io.BytesIO()
    Image.new("RGB", size, colour).convert(mode).save(content, kind)
    return content.getvalue()


def make_folders(root, count=8):
    for split in ("train", "val"):
        for colour in ("blue", "red"):
            (root / split / colour).mkdir(parents=True)
            for number in range(count):
                (root / split / colour / f"{number}.png").write_bytes(encoded(colour))
    return root


@pytest.mark.parametrize(
    ("depth", "classes", "count"),
    [(18, 1000, 11_689_512), (34, 1000, 21_797_672), (50, 1000, 25_557_032), (20, 10, 272_474)],
)
def test_resnets_have_the_published_sizes(depth, classes, count):
    model = ResNet(classes, depth)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model(torch.zeros(2, 3, 32, 32, dtype=torch.uint8)).shape == (2, classes)


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "GIF")]
)
@pytest.mark.parametrize("augment", [False, True])
def test_any_colour_space_becomes_rgb(mode, kind, augment):
    image = Pixels(96, augment=augment, as_bytes=True)(
        encoded((255, 0, 51), (901, 603), mode, kind)
    )
    assert image.shape == (3, 96, 96)
    assert image.float().mean((1, 2)).tolist() == pytest.approx([255, 0, 51], abs=3)


def test_floats_and_bytes_give_the_model_the_same_input():
    data, model = encoded((255, 0, 51)), ResNet(3).eval()
    floats, raw = (Pixels(12, as_bytes=flag)(data)[None] for flag in (False, True))
    assert floats[0, :, 0, 0].tolist() == pytest.approx([2.2489, -2.0357, -0.9156], abs=1e-4)
    torch.testing.assert_close(model(floats), model(raw))


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    content = io.BytesIO()
    Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)).save(content, "PNG")
    assert Pixels(8, channels=1, as_bytes=True)(content.getvalue()).unique().tolist() == [128]


def test_ordinary_folders_read_like_clean_ones(tmp_path):
    root = make_folders(tmp_path / "data") / "train"
    clean = ImageFolder(root).fingerprint()
    (root / "red/0.png").rename(root / "red/0.JPEG")
    for clutter in (".DS_Store", "red/._1.png", "red/Thumbs.db", ".ipynb_checkpoints/a.png"):
        (root / clutter).parent.mkdir(exist_ok=True)
        (root / clutter).write_bytes(b"junk")
    messy = ImageFolder(root, as_bytes=True)
    assert (messy.fingerprint(), messy.class_names()) == (clean, ["blue", "red"])
    image, label = messy[8]
    assert (image[:, 0, 0].tolist(), label) == ([255, 0, 0], 1)


def test_validation_labels_follow_the_training_classes(tmp_path):
    root = make_folders(tmp_path / "data") / "val"
    shutil.rmtree(root / "blue")
    assert ImageFolder(root, classes=["blue", "red"])[0][1] == 1
    with pytest.raises(UsageError, match="does not know: red"):
        ImageFolder(root, classes=["blue"])


def test_validation_classes_in_another_order_are_refused(tmp_path):
    settings = ["data=image_folder", f"data.root={make_folders(tmp_path)}", "batch.size=4"]
    settings += ["train.max_steps=1"]
    swapped, cause = "+data.val.classes=[red,blue]", "data.val.classes is red, blue, but"
    hvdtrain(*settings, swapped, cwd=tmp_path).refused(cause, "trained on blue, red")
    run = train(tmp_path / "run", *settings, "+data.val.classes=[blue,red]")
    hvdtrain("eval", run.path, swapped.lstrip("+")).refused(cause)


def test_moved_data_resumes_and_changed_data_does_not(tmp_path):
    root = make_folders(tmp_path / "data")
    (root / "train/red/notes.txt").write_text("not an image")
    settings = ["data=image_folder", "batch.size=4", "train.epochs=12"]
    paused = train(tmp_path / "run", *settings, f"data.root={root}", "train.stop_after=3", ranks=2)
    assert paused.result.output.count("notes.txt") == 1
    root = root.rename(tmp_path / "moved")
    result = hvdtrain("eval", paused.path, f"data.root={root}")
    assert json.loads(result.stdout)["examples"] == 16
    run = train(paused.path, *settings, f"data.root={root}")
    assert run.summary["val"]["accuracy"] == 1
    (root / "train/red/0.png").write_bytes(encoded("green", (40, 40)))
    hvdtrain(*settings, f"data.root={root}", f"run.dir={run.path}").refused("data.train: 16")


def test_missing_folder_is_refused_once(tmp_path):
    result = hvdtrain("experiment=cifar10", "data.root=/no/such", ranks=2, cwd=tmp_path)
    result.refused("/no/such/train", "Check the path")
