"""The quick ways to a crop give what a whole decode and Pillow's resize give."""

import io
import os
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from hvdtrain.recipes.image import ResNet, pixels, stacking
from hvdtrain.recipes.image.decoding import open_image
from hvdtrain.recipes.image.jpeg import upper_part
from hvdtrain.recipes.image.pixels import Pixels


def saved(size=(301, 227), mode="RGB", kind="JPEG", **options):
    """Fine coloured noise, in which a wrong row or a missing antialias shows."""
    noise = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    content = io.BytesIO()
    image = Image.fromarray(noise).filter(ImageFilter.SMOOTH)
    image.convert(mode).save(content, kind, **options)
    return content.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(exif=exif)


def with_thumbnail():
    small = saved((16, 16))
    return b"\xff\xd8\xff\xe5" + (len(small) + 2).to_bytes(2, "big") + small + saved()[2:]


SEQUENTIAL = {
    "4:2:0": saved(quality=95),
    "4:2:2": saved(subsampling="4:2:2"),
    "4:4:4": saved(subsampling="4:4:4", optimize=True),
    "grey": saved(mode="L"),
    "CMYK": saved(mode="CMYK"),
    "restarts": saved(restart_marker_rows=1),
    "thumbnail": with_thumbnail(),
}
FILES = SEQUENTIAL | {
    "trailing bytes": saved() + b"more",
    "a hole": saved()[:9000] + saved()[12_000:],
    "a second start": saved()[:-300] + b"\xff\xd8" + saved()[-300:],
    "progressive": saved(progressive=True),
    "turned": turned(),
    "PNG": saved(kind="PNG"),
    "16 bits": saved(mode="I", kind="PPM"),
    "large": saved((1500, 1100)),
    "one row": saved((400, 1)),
    "cut early": saved()[:3000],
    "cut late": saved()[:-300],
    "no end": saved()[:-2],
}


def outcome(treat, data, seed):
    random.seed(seed)
    try:
        return treat(data).tolist()
    except OSError as error:
        return str(error)


@pytest.mark.parametrize("scale", [1, 2, 4])
@pytest.mark.parametrize("kind", SEQUENTIAL)
def test_the_upper_part_of_a_jpeg_is_decoded_alone_and_exactly(kind, scale):
    def opened():
        image = open_image(SEQUENTIAL[kind])
        image.draft(None, (image.width // scale, image.height // scale))
        return image

    whole = np.asarray(opened())
    for rows in range(1, 50):
        part = np.asarray(upper_part(opened(), rows))
        assert rows <= len(part) < len(whole)
        assert np.array_equal(part[:rows], whole[:rows])


@pytest.mark.parametrize("kind", FILES)
def test_stopping_at_the_crop_changes_no_image_and_no_message(kind, monkeypatch):
    treat = Pixels(72, augment=True, as_bytes=True)
    outcomes = [outcome(treat, FILES[kind], seed) for seed in range(8)]
    monkeypatch.setattr(pixels, "upper_part", lambda image, _: image)
    for seed, quick in enumerate(outcomes):
        whole = outcome(treat, FILES[kind], seed)
        if kind in ("cut early", "cut late", "no end", "a second start"):
            assert isinstance(quick, str) and quick == whole
        else:  # Pillow rounds otherwise if a reduced decode's height changes its order of passes
            assert np.abs(np.subtract(quick, whole)).max() <= (kind == "large")


@pytest.mark.parametrize("has_avx2", [True, False])
@pytest.mark.parametrize(("channels", "mode"), [(3, "RGB"), (1, "L")])
def test_a_random_crop_is_pillows_but_for_rounding(channels, mode, has_avx2, monkeypatch):
    monkeypatch.setattr(pixels, "_HAS_AVX2", has_avx2)
    data, flips = SEQUENTIAL["4:2:0"], set()
    for seed in range(12):
        ours = np.array(outcome(Pixels(128, channels, True, as_bytes=True), data, seed))
        random.seed(seed)
        crop = open_image(data).convert(mode).crop(pixels._random_box(301, 227))
        plain = np.atleast_3d(crop.resize((128, 128), Image.Resampling.BILINEAR))
        flips.add(flip := random.random() < 0.5)
        errors = ours.transpose(1, 2, 0) - (plain[:, ::-1] if flip else plain)
        assert np.abs(errors).max() <= 2 and abs(errors.mean()) < 0.05
    assert flips == {True, False}


def test_the_model_normalises_bytes_to_the_same_bits_as_the_data_set():
    data = SEQUENTIAL["4:2:0"]
    floats, raw = (
        torch.tensor([outcome(Pixels(96, augment=True, as_bytes=flag), data, 0)], dtype=dtype)
        for flag, dtype in ((False, torch.float32), (True, torch.uint8))
    )
    assert torch.equal(ResNet(3)._normalised(raw), floats)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bfloat16])
def test_a_worker_stacks_images_in_shared_memory_if_it_can(dtype, monkeypatch):
    images = [(255 * torch.rand(3, 5, 7)).to(dtype).permute(1, 2, 0) for _ in range(4)]
    monkeypatch.setattr(stacking, "get_worker_info", object)
    descriptors = len(os.listdir("/proc/self/fd"))
    batch = stacking.stacked(images)
    assert batch.is_shared() == hasattr(os, "memfd_create")
    assert batch.dtype == dtype and torch.equal(batch, torch.stack(images))
    del batch
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert torch.equal(stacking.stacked(images), torch.stack(images))
