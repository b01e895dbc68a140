"""Text and images from tasks and hooks."""

import base64
import io
import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import toys
from harness import events, hvdtrain, toy, traced, train
from matplotlib.figure import Figure
from pictured import HOSTILE
from PIL import Image
from strangers import waits_in_step
from test_joint_loss import JOINT

from hvdtrain import Task, UsageError
from hvdtrain.media import copied, encoded
from hvdtrain.monitor.report.samples import read_samples
from hvdtrain.training.task_media import MediaCollector

SHOWING = toy("pictures", "model._target_=pictured.Showing", "batch.size=4", "batch.per_step=6")
SHOWING += ["train.max_steps=8", "log.media_every_steps=3", "eval.every_steps=4"]
NOTED = [*SHOWING, "hooks.notes._target_=pictured.Notes"]
RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
CHW = torch.from_numpy(RGB).permute(2, 0, 1)


def pixels(image):
    return np.array(Image.open(io.BytesIO(encoded(copied("image", "x", image)).content)))


def logged(run):
    return [json.loads(line) for line in (run.path / "media.jsonl").read_text().splitlines()]


def steps_of(run, name):
    return [line["step"] for line in logged(run) if line["name"] == name]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    return train(folder / "run", *NOTED, f"model.trace={folder}/trace")


@pytest.mark.parametrize(
    "image",
    [
        RGB,
        RGB / 255,
        RGB[::-1].copy()[::-1],
        CHW,
        CHW[None],
        [CHW],
        Image.fromarray(RGB),
        (CHW / 255).requires_grad_(),
    ],
)
def test_every_form_of_an_image_gives_the_same_pixels(image):
    assert np.array_equal(pixels(image), RGB)


def test_where_both_ends_could_be_channels_a_tensors_come_first_and_an_arrays_last():
    assert pixels(torch.zeros(1, 8, 4)).shape == (8, 4)
    assert pixels(np.zeros((1, 8, 4))).shape == (1, 8, 4)


def test_floats_outside_0_to_1_are_stretched_and_a_nan_is_black():
    row = torch.tensor([[-1, 0, 1, torch.nan]], dtype=torch.bfloat16)
    assert pixels(row).tolist() == [[0, 128, 255, 0]]
    assert pixels(np.array([[0.2, 0.4]])).tolist() == [[51, 102]]
    assert pixels(np.array([[True, False]])).tolist() == [[255, 0]]


def test_a_batch_is_a_grid_of_bounded_size_and_a_figure_is_drawn():
    grid = pixels(torch.stack([CHW, 255 - CHW, CHW]))
    assert grid.shape == (12, 16, 3) and np.array_equal(grid[:5, 9:], 255 - RGB)
    assert pixels(torch.zeros(100, 1, 200, 200)).shape == (1022, 1022, 3)
    assert pixels(Figure((2, 1), dpi=50, facecolor="red"))[25, 99].tolist() == [255, 0, 0, 255]


@pytest.mark.parametrize(
    ("kind", "name", "value", "phrase"),
    [
        ("image", "x", torch.zeros(16, 8, 8), "images[:, None]"),
        ("image", "x", torch.zeros(8, 8).long(), "int64 values"),
        ("image", "x", torch.zeros(0, 3, 8, 8), "the shape (0, 3, 8, 8)"),
        ("image", "x", "cat.png", "got str"),
        ("image", "x", [], "empty list"),
        ("text", "x", ["a"], "needs a str"),
        ("text", "two\nlines", "a", "must be a name"),
    ],
)
def test_what_is_ambiguous_is_refused(kind, name, value, phrase):
    with pytest.raises(UsageError, match=re.escape(phrase)):
        copied(kind, name, value)


@pytest.mark.slow
def test_a_compiled_loss_logs_without_being_compiled_again():
    class Noting(Task):
        def loss(self, batch):
            self.log_image("x", batch)
            self.log_text("sum", str(batch.tolist()))
            return (batch + 1).sum()

    graphs, task = [], Noting()
    loss = torch.compile(task.loss, backend=lambda graph, _: graphs.append(graph) or graph)
    for number in range(4):
        collector = MediaCollector([("image", "x")] * (number % 2))
        with collector.listening(task, 0):
            loss(torch.full((2, 2), 0.1 * number))
        assert len(collector.found) == 2 - number % 2
    assert len(graphs) == 1


def test_a_bad_image_in_statistics_is_refused_before_step_1(tmp_path):
    result = hvdtrain(*SHOWING, "model._target_=pictured.TwoChannels", f"run.dir={tmp_path}/run")
    result.refused("log_image('inputs', ...) cannot tell which axis")
    assert not (tmp_path / "run").exists()


def test_a_name_is_kept_once_in_an_interval_and_a_rare_one_whenever_it_comes(unbroken):
    assert steps_of(unbroken, "train/inputs") == steps_of(unbroken, "train/ids") == [1, 3, 6]
    met = [each for each in traced(unbroken.path.with_name("trace")) if 23 in each["ids"]]
    first = {each["step"] // 3: (each["step"], str(each["ids"])) for each in reversed(met)}
    rare = [(e["step"], e["text"]) for e in logged(unbroken) if e["name"] == "train/rare"]
    assert rare == sorted(first.values()) and rare
    assert steps_of(unbroken, "val/confusion") == steps_of(unbroken, "val/ids") == [4, 8]
    assert steps_of(unbroken, HOSTILE) == [*range(1, 9)]
    assert (steps_of(unbroken, "start"), steps_of(unbroken, "end")) == ([0], [8])


def test_the_image_is_the_one_that_the_task_had_when_it_called(tmp_path):
    run = train(tmp_path, *SHOWING, "data.train.augment=false", "train.max_steps=1")
    found = {line["name"]: line for line in logged(run)}
    images = toys.Pictures().images[json.loads(found["train/ids"]["text"]), :1]
    stored = Image.open(io.BytesIO(base64.b64decode(found["train/inputs"]["png"])))
    assert np.array_equal(np.array(stored), pixels(images))


@pytest.mark.parametrize("ranks", [2, 3])
def test_what_is_logged_does_not_depend_on_the_ranks(unbroken, tmp_path, ranks):
    assert logged(train(tmp_path, *NOTED, ranks=ranks)) == logged(unbroken)


def test_a_joint_loss_and_a_later_phase_log_alike_on_any_ranks(tmp_path):
    settings = [*JOINT, "model._target_=pictured.Twins", "log.media_every_steps=4"]
    settings += ["phases.pairs.params=[net,mix,log_scale]"]
    settings += ["phases.probe={loss:probe_loss,params:[probe],every:2}"]
    one = train(tmp_path / "one", *settings)
    assert steps_of(one, "train/embedded") == steps_of(one, "train/met") == [1, 4]
    assert steps_of(one, "train/probed") == [2, 4]
    assert steps_of(one, "val/embedded") == steps_of(one, "val/met") == [4]
    assert logged(train(tmp_path / "three", *settings, ranks=3)) == logged(one)


@pytest.mark.slow
def test_a_hook_logs_a_sharded_weight_whole(tmp_path):
    settings = [*SHOWING, "hooks.weights._target_=pictured.Weights", "train.max_steps=1"]
    run = train(tmp_path, *settings, "train.shard=weights", ranks=2)
    (line,) = (line for line in logged(run) if line["name"] == "weights")
    stored = np.array(Image.open(io.BytesIO(base64.b64decode(line["png"]))))
    assert np.array_equal(stored, pixels(run.weights["layers.5.weight"]))


def test_resuming_and_going_back_leave_nothing_doubled_or_stale(unbroken, tmp_path):
    def without_jobs_own(run):
        return [line for line in logged(run) if line["name"] not in ("start", "end")]

    settings = [*NOTED, "checkpoint.every_steps=1", "checkpoint.keep_last=8"]
    train(tmp_path, *settings, "train.stop_after=4")
    assert without_jobs_own(train(tmp_path, *settings)) == without_jobs_own(unbroken)
    run = train(tmp_path, *settings, "run.resume_from=2", "train.stop_after=3")
    assert max(line["step"] for line in logged(run)) == 3 and steps_of(run, "start") == [0, 2]
    run = train(tmp_path, *settings)
    assert without_jobs_own(run) == without_jobs_own(unbroken)
    assert events(run, "train/inputs/image") == [1, 3, 6]
    assert events(run, "val/grey/image") == [4, 8]
    assert steps_of(train(tmp_path, *settings), "end") == [3, 8]  # a job with no step left
    assert steps_of(train(tmp_path, *settings, "run.resume_from=0"), "start") == [0]


def test_an_evaluation_that_is_repeated_after_a_crash_replaces_what_it_logged(tmp_path):
    def crash(hook, run, scores):
        raise UsageError("the toy broke")

    settings = [*NOTED, "checkpoint.every_steps=4", f"run.dir={tmp_path}"]
    with mock.patch("pictured.Notes.on_evaluation", crash):
        hvdtrain(*settings).refused("the toy broke")
    text = (file := tmp_path / "media.jsonl").read_text()
    assert '"val/ids"' in text
    file.write_text(text.replace('"val/ids"', '"stale"'))
    run = train(tmp_path, *settings)
    assert steps_of(run, "val/ids") == events(run, "val/ids/text") == [4, 8]
    assert steps_of(run, HOSTILE) == [*range(1, 9)] and not steps_of(run, "stale")


def test_returning_to_an_abandoned_checkpoint_drops_what_the_other_branch_logged(tmp_path):
    settings = [*NOTED, "checkpoint.every_steps=2", "checkpoint.keep_last=8"]
    train(tmp_path, *settings, "train.stop_after=6")
    train(tmp_path, *settings, "run.resume_from=2", "train.stop_after=4")
    run = train(tmp_path, *settings, "run.resume_from=6")
    assert steps_of(run, HOSTILE) == events(run, f"{HOSTILE}/text") == [1, 2, 7, 8]


def test_tensorboard_reads_them_as_images_and_as_text(unbroken):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    read = EventAccumulator(str(unbroken.path / "tensorboard"), {"tensors": 0}).Reload()
    assert f"{HOSTILE}/text" in read.PluginTagToContent("text")
    assert read.Tensors(f"{HOSTILE}/text")[0].tensor_proto.string_val == [b"    <b>1</b>"]
    assert "val/grey/image" in read.PluginTagToContent("images")
    width, height, png = read.Tensors("val/grey/image")[-1].tensor_proto.string_val
    assert (width, height, Image.open(io.BytesIO(png)).getpixel((0, 0))) == (b"7", b"5", 8)


def test_the_size_limit_is_said_once_and_training_goes_on(tmp_path):
    run = train(tmp_path, *NOTED, "log.media_megabytes=0.0002")
    assert run.result.stderr.count("have reached log.media_megabytes=0.0002") == 1
    assert {line["step"] for line in logged(run)} == {0, 1} and run.summary["step"] == 8


@pytest.mark.slow
def test_the_report_shows_them_with_text_as_text(unbroken, tmp_path):
    assert hvdtrain("report", unbroken.path, "-o", tmp_path / "page").status == 0
    page = (tmp_path / "page").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;b&gt;8&lt;/b&gt;" in page
    assert page.count("data:image/png") == 3 + 2 + 2 and "4 of 8 steps" in page


def test_the_report_stays_within_its_size_and_passes_over_damage(unbroken, tmp_path):
    file = shutil.copy(unbroken.path / "media.jsonl", tmp_path / "media.jsonl")
    with file.open("a") as stream:
        stream.write('{"step": 9, "name": "bad", "png": "AAAA"}\n{"step": 9, "na')
    shown, left_out = read_samples(file, 1000)
    sizes = [len(s["address"]) + len(s["text"]) for name in shown for s in name["samples"]]
    assert 0 < sum(sizes) <= 1000 and "bad" in left_out


@pytest.mark.launches
def test_a_mirror_restores_them_with_the_jobs_records(unbroken, tmp_path):
    settings = [*NOTED, f"checkpoint.mirror={tmp_path}/mirror"]
    train(tmp_path / "lost", *settings, "train.stop_after=4")
    run = train(tmp_path / "run", *settings)
    assert steps_of(run, "train/ids") == [1, 3, 6] and steps_of(run, "end") == [4, 8]
    records = sorted(run.path.glob("jobs/*/packages.txt"))
    assert [file.parent.name for file in records] == ["job-0001", "job-0002"]


def test_only_a_step_whose_image_is_kept_waits_for_the_gpu_again(standin_gpus, tmp_path):
    standin_gpus(1)
    settings = [*SHOWING, "model._target_=pictured.OnlyImages", "loader.workers=0"]
    run = train(tmp_path, *settings, "hooks.waits._target_=strangers.Waits")
    assert waits_in_step(tmp_path, 2) == waits_in_step(tmp_path, 7) == ["control.py"]
    assert "media.py" in waits_in_step(tmp_path, 6)
    assert steps_of(run, "train/inputs") == [1, 3, 6] and steps_of(run, "val/inputs") == [4, 8]
