"""No part of a shard is chosen or dropped in silence."""

import logging

import pytest
import shard_writers as write
from test_shards import EXAMPLES, contents

from hvdtrain import UsageError
from hvdtrain.recipes.image import TFRecordImages, WebDatasetImages

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def shard(tmp_path, monkeypatch):
    """Return a function that makes a dataset of members, whose warnings reach caplog."""
    monkeypatch.setattr(logging.getLogger("hvdtrain"), "propagate", True)

    def make(members, **keys):
        (tmp_path / "a.tar").write_bytes(write.tar_of(members))
        return WebDatasetImages(tmp_path / "a.tar", **keys)

    return make


def test_a_depth_map_before_the_photo_is_not_trained_on(tmp_path, shard, caplog):
    members = [("1.cls", b"2"), ("1.depth.png", b"depth"), ("1.jpg", b"photo"), ("NOTES", b"")]
    assert contents(shard(members)) == [(b"photo", 2)]
    (warning,) = caplog.messages
    assert "1.jpg are used, and files such as 1.depth.png, NOTES are not" in warning
    chosen = WebDatasetImages(tmp_path / "a.tar", image_key="depth.png")
    assert (contents(chosen), len(caplog.messages)) == ([(b"depth", 2)], 1)


@pytest.mark.parametrize(("suffix", "label"), [("cls", "%d"), ("json", '{"cls": %d}')])
def test_names_with_dots_are_samples_of_their_own(shard, caplog, suffix, label):
    names = ["v1.0/cat.1", "v1.0/cat.10", "v1.0/cat.1.2", "x_jpg.rf.9f", "plain"]
    members = []
    for number, name in enumerate(names):
        members += [(f"{name}.{suffix}", (label % number).encode()), (f"{name}.jpg", name.encode())]
    assert contents(shard(members)) == [(name.encode(), n) for n, name in enumerate(names)]
    assert not caplog.messages


ONE = [("1.cls", b"0"), ("1.jpg", b"a")]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([*ONE, ("1.png", b"b")], "data.image_key to one of jpg, png"),
        ([("1.cls", b"0"), ("1.l.jpg", b""), ("1.r.jpg", b"")], "one of l.jpg, r.jpg"),
        ([*ONE, ("2.cls", b"0"), ("2.depth.png", b"")], "such as 1.jpg, 2.depth.png"),
        ([*ONE, *ONE], "1.cls at offset 2048 repeats"),
        ([*ONE, ("2.cls", "1.cls"), ("2.jpg", "1.jpg")], "2.cls .* --hard-dereference"),
        ([("a.1.cls", b"0"), ("a.1.jpg", b""), ("a.2.jpg", b"")], r"has \.2\.jpg, but needs"),
        ([("1.jpg", b""), ("1.json", b'{"cls": 2.7}')], "1.json has no whole number under cls"),
        ([("1.jpg", b""), ("1.cls", b"cat")], "1.cls has no whole number"),
    ],
)
def test_an_ambiguous_sample_is_refused_with_its_cause(shard, members, message):
    with pytest.raises(UsageError, match=message):
        len(shard(members))


def test_tars_joined_end_to_end_are_read_whole(tmp_path):
    (tmp_path / "a").write_bytes(write.tar(EXAMPLES[:2]) + write.tar(EXAMPLES[2:]))
    assert contents(WebDatasetImages(tmp_path / "a")) == EXAMPLES


def test_shards_in_a_subfolder_or_behind_a_broken_link_are_reported(tmp_path, shard, caplog):
    shard(ONE)
    (tmp_path / "more").mkdir()
    WebDatasetImages(tmp_path)
    assert "not searched for shards: more" in caplog.text
    (tmp_path / "b.tar").symlink_to(tmp_path / "gone.tar")
    with pytest.raises(UsageError, match=r"b\.tar is a link to a file that does not"):
        WebDatasetImages(tmp_path)


def test_a_record_with_several_labels_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(write.record({"image/encoded": b"", "image/class/label": (3, 5)}))
    with pytest.raises(UsageError, match="2 values in image/class/label"):
        len(TFRecordImages(tmp_path / "a"))


def test_shards_that_number_the_classes_differently_are_refused(tmp_path):
    for file, names in (("train", [b"cat", b"dog"]), ("val", [b"dog"])):
        records = (
            write.record({"image/encoded": b"", "image/class/label": n, "image/class/text": name})
            for n, name in enumerate(names)
        )
        (tmp_path / file).write_bytes(b"".join(records))
    classes = TFRecordImages(tmp_path / "train").class_names()
    assert classes == ["cat", "dog"]
    with pytest.raises(UsageError, match="gives the class dog the label 0, but the model's is 1"):
        len(TFRecordImages(tmp_path / "val", classes))
    with pytest.raises(UsageError, match="gives the class dog the label 0"):
        len(TFRecordImages([tmp_path / "val", tmp_path / "train"]))
    with pytest.raises(UsageError, match=r"data\.classes is 'names\.txt', but must be"):
        TFRecordImages(tmp_path / "val", "names.txt")
