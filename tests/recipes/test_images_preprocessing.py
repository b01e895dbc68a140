"""mean, std and transform reach training, validation, predict and exports alike."""

import json
import random

import numpy as np
import pytest
import shard_writers as write
import torch
from harness import hvdtrain, train
from PIL import Image, ImageOps
from test_images import encoded, make_folders
from torch import nn

from hvdtrain import UsageError
from hvdtrain.config.targets import build
from hvdtrain.recipes.image import Digits, ImageFolder, ResNet, TFRecordImages, WebDatasetImages

pytestmark = pytest.mark.usefixtures("cache")

COLOUR = (255, 0, 51)


def inverted(image):
    return ImageOps.invert(image.resize((4, 4)))


def as_tensor(image):
    return torch.tensor(np.asarray(image.resize((4, 4)))).permute(2, 0, 1) / 255


def mirrored_at_random(image):
    return inverted(ImageOps.mirror(image) if random.random() < 0.5 else image)


class Brightened:
    def __init__(self, by):
        self.by = by

    def __call__(self, image):
        return as_tensor(image) + self.by


class ChannelMeans(nn.Module):
    """Its output shows its input. It has a `std` of its own, which the data's must not replace."""

    def __init__(self, std=0.0):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(3) + torch.tensor(std))

    def forward(self, images):
        return images.float().mean((2, 3)) + self.bias


def first_channel(output, _target):
    return output[:, 0].mean()


@pytest.fixture(params=["folder", "tfrecord", "webdataset"])
def dataset(request, tmp_path):
    (tmp_path / "data/a").mkdir(parents=True)
    (tmp_path / "data/a/0.png").write_bytes(image := encoded(COLOUR))
    (tmp_path / "tfrecord").write_bytes(write.tfrecord([(image, 0)]))
    (tmp_path / "tar").write_bytes(write.tar([(image, 0)]))
    kind, name = {
        "folder": (ImageFolder, "data"),
        "tfrecord": (TFRecordImages, "tfrecord"),
        "webdataset": (WebDatasetImages, "tar"),
    }[request.param]
    return lambda **keys: kind(tmp_path / name, **keys)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"mean": 0.5, "std": 0.5}, [1, -1, -0.6]),
        ({"mean": [0, 0.5, 0.1], "std": [1, 0.25, 0.1]}, [1, -2, 1]),
        ({"mean": 0, "std": 1, "transform": f"{__name__}.inverted"}, [0, 1, 0.8]),
        ({"transform": f"{__name__}.as_tensor"}, [1, 0, 0.2]),
        ({"as_bytes": True}, COLOUR),
    ],
)
def test_training_and_validation_get_another_normalisation(dataset, keys, expected):
    training = dataset(**keys)
    for each in (training, dataset(**training.metadata())):
        assert each[0][0][:, 0, 0].tolist() == pytest.approx(expected, abs=1e-6)


def test_the_digits_take_the_same_keys():
    plain = Digits(mean=0, std=1)[0][0]
    assert plain[0, 0].tolist() == pytest.approx(np.array([0, 0, 0, 191, 207, 79, 0, 0]) / 255)
    kept = Digits(mean=0, std=1, transform="PIL.ImageOps.invert").metadata()["preprocessing"]
    torch.testing.assert_close(Digits(preprocessing=kept)[0][0], 1 - plain)


def test_a_resnet_normalises_bytes_with_the_datas_mean(tmp_path):
    root, keys = make_folders(tmp_path, 1) / "train", {"mean": 0.1, "std": 0.9}
    floats, raw = ImageFolder(root, **keys), ImageFolder(root, as_bytes=True, **keys)
    model = ResNet(depth=8, **raw.metadata()).eval()
    torch.testing.assert_close(model(raw[0][0][None]), model(floats[0][0][None]))


def probe(tmp_path, *keys):
    """The settings of a run whose predictions are its inputs, and whose loss is their red."""
    root = make_folders(tmp_path / "data", 1)
    settings = ["data=image_folder", f"data.root={root}", "data.train.augment=false"]
    settings += ["model=supervised", f"model.module._target_={__name__}.ChannelMeans"]
    settings += [f"model.criterion._target_={__name__}.first_channel"]
    settings += ["model.criterion._partial_=true", "optim.lr=1e-12", "batch.size=2"]
    return [*settings, "train.max_steps=1", *keys]


def predicted(model, tmp_path, *keys):
    (tmp_path / "new.png").write_bytes(encoded(COLOUR))
    return hvdtrain("predict", model, tmp_path / "new.png", "--json", *keys)


def test_predict_and_an_export_use_what_training_used(tmp_path):
    keys = ["data.train.mean=0.5", "data.train.std=0.25"]
    run = train(
        tmp_path / "run", *probe(tmp_path, *keys, f"data.train.transform={__name__}.inverted")
    )
    assert run.summary["val"]["loss"] == pytest.approx(0, abs=1e-6)  # the mean of 2 and -2
    assert hvdtrain("export", run.path, tmp_path / "export").status == 0
    for model in (run.path, tmp_path / "export"):
        result = json.loads(predicted(model, tmp_path).stdout)
        assert result["prediction"] == pytest.approx([-2, 2, 1.2], abs=1e-5)


def test_a_transform_built_by_target_must_be_named_for_validation_and_predict(tmp_path):
    keys = [f"data.train.transform._target_={__name__}.Brightened", "data.train.transform.by=2"]
    settings = probe(tmp_path, *keys)
    hvdtrain(*settings, f"run.dir={tmp_path / 'run'}").refused("data.val.transform must")
    run = train(tmp_path / "run", *settings, "data.val.transform=${data.train.transform}")
    assert run.summary["val"]["loss"] == pytest.approx(2.5)
    predicted(run.path, tmp_path).refused("model.transform must")
    result = predicted(run.path, tmp_path, "model.transform=${data.train.transform}")
    assert json.loads(result.stdout)["prediction"] == pytest.approx([3, 2, 2.2])


def test_a_random_transform_is_never_used_for_validation_unasked(tmp_path):
    root = make_folders(tmp_path, 1) / "train"
    metadata = ImageFolder(root, transform=f"{__name__}.mirrored_at_random").metadata()
    node = {"_target_": "hvdtrain.recipes.image.ImageFolder", "path": root}
    with pytest.raises(UsageError, match=r"is random, so data\.val\.transform"):
        build(node, "data.val", metadata)
    assert build({**node, "transform": inverted}, "data.val", metadata)[0][0].shape == (3, 4, 4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mean": [123.7, 116.3, 103.5]}, "divide values on a scale of 255"),
        ({"std": 0}, "std=0 does not suit"),
        ({"mean": [0.5] * 3, "channels": 1}, "with channels=1"),
        ({"transform": "no.such"}, "transform=no.such cannot be imported"),
        ({"transform": f"{__name__}.Brightened"}, "build a class with transform._target_"),
        ({"transform": np.asarray}, r"returned a ndarray of the shape \[12, 12, 3\]"),
        ({"transform": as_tensor, "mean": 0.5}, "Unset mean, std"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused_at_the_start(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        ImageFolder(make_folders(tmp_path, 1) / "train", **keys).metadata()


def test_a_transform_that_leaves_sizes_unlike_is_named(tmp_path):
    root = make_folders(tmp_path, 1) / "train"
    Image.new("RGB", (5, 7)).save(root / "red/0.png")
    images = ImageFolder(root, transform=ImageOps.invert)
    with pytest.raises(UsageError, match=r"several shapes: \(3, 7, 5\), \(3, 12, 12\)"):
        images.collate([images[0], images[1]])
