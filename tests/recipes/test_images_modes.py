"""Every mode that Pillow opens is scaled rightly, or refused."""

import io
import logging
import struct

import numpy as np
import pytest
from harness import hvdtrain, train
from PIL import Image

from hvdtrain.recipes.image import ImageFolder, decoding
from hvdtrain.recipes.image.files import ImageFiles
from hvdtrain.recipes.image.pixels import Pixels

pytestmark = pytest.mark.usefixtures("cache")

GREYS = np.tile(np.array([0, 51, 204, 255], np.uint8), (4, 1))


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hvdtrain"), "propagate", True)
    return caplog


def saved(image, kind="TIFF", **options):
    content = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        content, kind, **options
    )
    return content.getvalue()


def tiff(row, bits, sample_format=1, photometric=1):
    """A grey 4x4 TIFF of a kind that Pillow reads but does not write."""
    tags = {256: 4, 257: 4, 258: bits, 262: photometric, 273: 8, 279: 4 * len(row)}
    tags[339] = sample_format
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + 4 * len(row))
    return start + 4 * row + struct.pack("<H", len(tags)) + entries + bytes(4)


def seen(data, channels=1, **keys):
    return Pixels(4, channels, mean=0, std=1, **keys)(data).numpy()


def in_mode(mode):
    return saved(Image.fromarray(GREYS).convert("RGB").convert(mode))


SAME_PICTURE = {
    **{mode: in_mode(mode) for mode in ("L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "LAB")},
    "float": saved(GREYS.astype(np.float32) / 255),
    "16-bit PNG": saved(GREYS.astype(np.uint16) * 257, "PNG"),
    "16-bit TIFF": saved(GREYS.astype(np.uint16) * 257),
    "big-endian": saved((GREYS.astype(np.uint16) * 257).astype(">u2")),
    "10-bit PGM": b"P5 4 4 1020\n" + (GREYS.astype(np.uint16) * 4).astype(">u2").tobytes(),
    "12-bit TIFF": tiff(bytes.fromhex("000333cccfff"), 12),
    "white is zero": tiff(((255 - GREYS[0]).astype("<u2") * 257).tobytes(), 16, photometric=0),
}


@pytest.mark.parametrize("kind", SAME_PICTURE)
def test_one_picture_reads_alike_in_every_mode(kind):
    for channels in (1, 3):
        expected = np.stack([GREYS / 255] * channels)
        for keys in ({}, {"transform": lambda image: image}):
            assert seen(SAME_PICTURE[kind], channels, **keys) == pytest.approx(expected, abs=0.005)
        raw = seen(SAME_PICTURE[kind], channels, as_bytes=True)
        assert raw / 255 == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(GREYS.astype(np.float32) * 4), "floats from 0 to 1020"),
        (saved(GREYS.astype(np.float32) / 51 - 2), "floats from -2 to 3"),
        (saved(GREYS.astype(np.float32) / 255 - 0.5), "floats from -0.5 to 0.5"),
        (saved(np.full((4, 4), np.nan, np.float32)), "floats from nan"),
        (saved(GREYS.astype(np.int32) * 1000), "integers from 0 to 255000"),
        (tiff(np.array([-1000, 0, 40, 900], "<i2").tobytes(), 16, 2), "integers from -1000"),
        (tiff(np.array([-100, 0, 40, 90], "i1").tobytes(), 8, 2), "negative integers"),
    ],
    ids=range(7),
)
def test_an_image_of_unknown_range_is_refused(data, cause):
    with pytest.raises(OSError, match=f"{cause}.*floats from 0 to 1"):
        seen(data)


@pytest.mark.parametrize(
    ("values", "white"),
    [(GREYS.astype(np.float32), "255"), (GREYS.astype(np.int32) * 257, "65,535")],
)
def test_floats_to_255_and_wide_integers_to_65535_are_read_with_a_warning(warnings, values, white):
    decoding._assumed.cache_clear()
    for _ in range(2):
        assert seen(saved(values))[0] == pytest.approx(GREYS / 255)
    assert warnings.text.count(f"{white} is taken for white") == 1


def test_float_tiffs_from_0_to_1_are_learnt_and_other_floats_are_named(tmp_path):
    for split in ("train", "val"):
        for name, value in (("dark", 0.2), ("light", 0.8)):
            (folder := tmp_path / split / name).mkdir(parents=True)
            for number in range(4):
                (folder / f"{number}.tif").write_bytes(saved(np.full((8, 8), value, np.float32)))
    settings = ["data=image_folder", f"data.root={tmp_path}", "batch.size=8", "train.max_steps=30"]
    run = train(tmp_path / "run", *settings, "data.train.augment=false", "eval.every_steps=30")
    assert run.summary["val"]["accuracy"] == 1
    (tmp_path / "new.tif").write_bytes(saved(np.full((8, 8), 900, np.float32)))
    hvdtrain("predict", run.path, tmp_path / "new.tif").refused("new.tif", "floats from 900")


def test_few_bits_in_a_deep_file_keep_their_detail_and_get_a_warning(tmp_path, warnings):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/scan.png").write_bytes(saved(GREYS.astype(np.uint16), "PNG"))
    ImageFolder(tmp_path).metadata()
    assert "scan.png reach only 0.39%" in warnings.text
    image, _ = ImageFolder(tmp_path, mean=0, std=1 / 257)[0]
    assert image[0].numpy() == pytest.approx(GREYS / 255, abs=1e-5)


@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - GREYS), (255, GREYS)])
def test_a_picture_drawn_in_alpha_alone_is_not_blank(ink, expected):
    glyph = np.dstack([np.full((4, 4, 3), ink, np.uint8), GREYS])
    assert seen(saved(glyph, "PNG"))[0] == pytest.approx(expected / 255)


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "WEBP", "TIFF"])
def test_every_format_is_turned_as_its_exif_says(kind):
    (exif := Image.Exif())[0x0112] = 6
    image = Image.fromarray(GREYS).convert("RGB")
    preview = {"save_all": True, "append_images": [image]} if kind == "MPO" else {}
    options = {} if kind == "TIFF" else {"quality": 100, "lossless": True}
    data = saved(image, kind, exif=exif, **options, **preview)
    assert Image.open(io.BytesIO(data)).format == kind
    assert seen(data)[0] == pytest.approx(GREYS.T / 255, abs=0.02)


def test_further_pages_and_files_that_predict_leaves_out_are_reported(tmp_path, warnings):
    (tmp_path / "data/a").mkdir(parents=True)
    pages = saved(GREYS, save_all=True, append_images=[Image.fromarray(GREYS.T)])
    (tmp_path / "data/a/stack.tif").write_bytes(pages)
    ImageFolder(tmp_path / "data").metadata()
    assert "more in files such as" in warnings.text and "stack.tif" in warnings.text
    (tmp_path / "data/a/photo.heic").write_bytes(b"")
    assert len(ImageFiles([str(tmp_path / "data")], 4, 1)) == 1
    assert "photo.heic" in warnings.text
