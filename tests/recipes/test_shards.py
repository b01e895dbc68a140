import gzip
import itertools
import multiprocessing
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import shard_writers as write
from harness import train
from hypothesis import given
from hypothesis import strategies as st
from test_images import encoded

import hvdtrain
from hvdtrain import UsageError, children
from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.formats import index
from hvdtrain.data.formats.tfrecord import masked_crc
from hvdtrain.data.plan import EpochPlan, Position
from hvdtrain.recipes.image import ImageFolder, TFRecordImages, WebDatasetImages
from hvdtrain.recipes.image.pixels import Pixels

pytestmark = pytest.mark.usefixtures("cache")

EXAMPLES = [(encoded((number, 0, 0)), number % 3) for number in range(6)]
FORMATS = [(TFRecordImages, write.tfrecord), (WebDatasetImages, write.tar)]


def contents(dataset):
    return [dataset.read(number) for number in range(len(dataset))]


def test_checksum_is_tensorflows():
    assert masked_crc(b"123456789") == (0xC78AB0E5).to_bytes(4, "little")


@pytest.mark.parametrize(("reader", "writer"), FORMATS)
@pytest.mark.parametrize(
    "pack",
    [bytes, gzip.compress, zlib.compress, lambda d: gzip.compress(d[:99]) + gzip.compress(d[99:])],
)
def test_folder_glob_and_range_read_the_same_records(tmp_path, reader, writer, pack):
    folder = tmp_path / "data"
    folder.mkdir()
    for number in range(3):
        (folder / f"part-0{number}").write_bytes(
            pack(writer(EXAMPLES[2 * number : 2 * number + 2]))
        )
    for stray in (".DS_Store", "README.md", "_SUCCESS"):
        (folder / stray).write_text("stray")
    before = sorted(folder.iterdir())
    for path in (folder, f"{folder}/part-*", f"{folder}/part-{{00..02}}"):
        assert contents(reader(path)) == EXAMPLES
    assert sorted(folder.iterdir()) == before
    with pytest.raises(UsageError, match="part-03"):
        reader(f"{folder}/part-{{00..03}}")


def test_index_is_built_once_in_parallel_and_again_when_stale(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(index, "_WORTH_WORKERS", 0)
    # A fork server would keep an earlier test's cache folder.
    monkeypatch.setattr(children, "fork_server", lambda: multiprocessing.get_context("spawn"))
    files = [tmp_path / "a.gz", tmp_path / "b"]
    files[0].write_bytes(gzip.compress(write.tfrecord(EXAMPLES[:2])))
    files[1].write_bytes(write.tfrecord(EXAMPLES[2:], packed=False))
    assert contents(TFRecordImages(files)) == EXAMPLES
    made = {file: file.stat().st_mtime_ns for file in cache.rglob("*")}
    TFRecordImages(files).prepare()
    assert made == {file: file.stat().st_mtime_ns for file in cache.rglob("*")}
    files[0].write_bytes(gzip.compress(write.tfrecord(EXAMPLES[:1])))
    assert contents(TFRecordImages(files)) == EXAMPLES[:1] + EXAMPLES[2:]
    assert len(list(cache.rglob("*"))) == len(made)


def test_unpacking_is_refused_without_room(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(gzip.compress(write.tfrecord(EXAMPLES)))
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=99)
    )
    with pytest.raises(UsageError, match="HVDTRAIN_CACHE"):
        TFRecordImages(tmp_path / "a").prepare()


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


SECOND = len(write.tfrecord(EXAMPLES[:1]))


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (TFRecordImages, write.tfrecord(EXAMPLES)[: SECOND + 5], f"{SECOND}: it is cut short"),
        (TFRecordImages, write.tfrecord(EXAMPLES)[: SECOND + 50], f"{SECOND}: it is cut short"),
        (TFRecordImages, flipped(write.tfrecord(EXAMPLES), SECOND + 1), f"{SECOND}: .* length"),
        (TFRecordImages, flipped(write.tfrecord(EXAMPLES), SECOND + 50), f"{SECOND}: .* checksum"),
        (TFRecordImages, gzip.compress(write.tfrecord(EXAMPLES))[:-20], r"\d+: it is cut short"),
        (WebDatasetImages, write.tar(EXAMPLES)[:2570], "2048: it is cut short"),
        (WebDatasetImages, write.tar(EXAMPLES)[:2048], "2048: it is cut short"),
        (WebDatasetImages, flipped(write.tar(EXAMPLES), 2050), "2048: a header is corrupt"),
    ],
    ids=range(8),
)
def test_damaged_shard_is_named_with_its_offset(tmp_path, reader, content, message):
    (tmp_path / "shard-7").write_bytes(content)
    with pytest.raises(UsageError, match=f"shard-7 is damaged at offset {message}"):
        reader(tmp_path / "shard-7").prepare()


@pytest.mark.parametrize(("reader", "writer"), FORMATS)
def test_damage_after_indexing_is_noticed_on_reading(tmp_path, reader, writer):
    file, content = tmp_path / "a", writer(EXAMPLES)
    file.write_bytes(content)
    reader(file).prepare()
    status = file.stat()
    file.write_bytes(flipped(content, content.index(EXAMPLES[3][0]) + 40))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(UsageError, match="damaged at offset"):
        reader(file).read(3)


def test_labels_from_one_need_first_label(tmp_path):
    (tmp_path / "a").write_bytes(write.tfrecord(EXAMPLES, first_label=1))
    assert contents(TFRecordImages(tmp_path / "a", classes=3, first_label=1)) == EXAMPLES
    with pytest.raises(UsageError, match=r"has the label 3.*data.first_label"):
        len(TFRecordImages(tmp_path / "a", classes=3))
    with pytest.raises(UsageError, match="image/class/label, image/encoded"):
        TFRecordImages(tmp_path / "a", label_key="label").prepare()


@given(st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_local_shuffle_reads_a_few_shards_at_a_time(window, per_step, with_sizes):
    shards = np.repeat(np.arange(12), 50)
    sizes = (
        np.random.default_rng(0).integers(1, 9, (600, 1)).astype(np.float32) if with_sizes else None
    )
    plan = EpochPlan(600, sizes, BatchConfig(size=4, shard_window=window), 0, shards)
    steps = itertools.islice(
        plan.steps(Position(per_step)), plan.steps_until(Position(per_step), 2)
    )
    order = [i for step in steps for part in step.microbatches for i in part.examples]
    assert sorted(order) == sorted([*range(600)] * 2) and order[:600] != order[600:]
    first, last = (
        {shard: n for n, shard in direction(list(enumerate(shards[order[:600]])))}
        for direction in (reversed, iter)
    )
    assert max(sum(first[s] <= n <= last[s] for s in range(12)) for n in range(600)) <= 2 * window


@pytest.mark.parametrize(
    ("archive", "data", "train_path", "val_path", "examples"),
    [
        (
            "tfrecord.tar.gz",
            "tfrecord",
            "tfrecord/tf_cnn_benchmarks/train-*",
            "tfrecord/tf_cnn_benchmarks/validation-*",
            128,
        ),
        (
            "tfrecord.tar.gz",
            "tfrecord",
            "tfrecord/mnist/mnist_train.tfrecord",
            "tfrecord/mnist/mnist_test.tfrecord",
            20,
        ),
        ("webdataset-sample.tgz", "webdataset", "", "", 90),
    ],
)
def test_sample_shards_train(shared, tmp_path, archive, data, train_path, val_path, examples):
    root = shared(f"formats/{archive}")
    config = {"data": data, "data.train.path": root / train_path, "data.val.path": root / val_path}
    config |= {"data.train.image_size": 28, "train.epochs": 1, "cluster.threads": 1}
    summary = hvdtrain.train({**config, "batch.shard_window": 2, "run.dir": tmp_path / "run"})
    assert (summary["status"], summary["val"]["examples"]) == ("finished", examples)
    assert summary["val"]["loss"] < 10


def test_every_kind_of_sample_jpeg_decodes_close_to_a_plain_decode(shared):
    from PIL import Image, ImageOps

    files = list((shared("images/jpeg-variety.tar.gz") / "jpeg-variety").rglob("*.jp*g"))
    assert len(files) == 12
    for file in files:
        ours = Pixels(224, as_bytes=True)(file.read_bytes()).permute(1, 2, 0).float().numpy()
        plain = ImageOps.fit(Image.open(file).convert("RGB"), (256, 256), Image.Resampling.BILINEAR)
        assert np.abs(ours - np.asarray(plain)[16:240, 16:240]).mean() < 2, file


def test_cifar10_gives_one_result_as_folders_tfrecords_and_tars(shared, tmp_path):
    root = shared("images/cifar10-subset.tar.gz") / "cifar10"
    examples = contents(ImageFolder(root / "train"))
    for name, writer in (("tfrecord", write.tfrecord), ("webdataset", write.tar)):
        (tmp_path / name).mkdir()
        for number in range(4):
            Path(tmp_path, name, str(number)).write_bytes(writer(examples[2500 * number :][:2500]))
    settings = ["train.exact=true", "batch.per_step=2", "train.max_steps=12", "data.val=null"]
    runs = [train(tmp_path / "folders", "data=image_folder", f"data.root={root}", *settings)]
    for name, ranks in (("tfrecord", 2), ("webdataset", None)):
        data = [f"data={name}", f"data.train.path={tmp_path / name}", "loader.workers=1"]
        runs.append(train(tmp_path / f"{name}-run", *data, *settings, ranks=ranks))
    assert len({run.sha for run in runs}) == 1
