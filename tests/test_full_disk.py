"""A disk that is full for a while leaves no gap in a run's records."""

import contextlib
import json
import logging
import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from harness import Run, events, launch, toy, train

import hvdtrain
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.checkpoint.store import Store
from hvdtrain.monitor.console import Console
from hvdtrain.monitor.writers import JsonLines, TensorBoard

BASE = toy("pictures", "batch.size=8", "batch.per_step=2", "train.exact=true", "cluster.threads=1")
BASE += ["train.max_steps=6", "log.every_steps=1", "checkpoint.every_steps=2"]
BASE += ["checkpoint.keep_last=9", "eval.every_steps=6", "optim.fused=false"]
BASE += ["hooks.disk._target_=test_full_disk.Refusing"]
STEPS = [1, 2, 3, 4, 5, 6]


class Refusing(hvdtrain.Hook):
    """The records' files refuse all after step 3, until step $ROOM_AT is about to be saved."""

    def on_start(self, run):
        self.real = {}

    def on_step(self, run, metrics):
        run.log_text("note", str(run.step))
        if run.step == 3 and "ROOM_AT" in os.environ:
            self.refuse()

    def on_checkpoint(self, run):
        if self.real and run.step == int(os.environ["ROOM_AT"]):
            for descriptor, real in self.real.items():
                os.dup2(real, descriptor)
                os.close(real)
            if "THEN_DIE" in os.environ:
                die_after_saving(run.step)

    def refuse(self):
        with open("/dev/full", os.environ.get("REFUSAL_MODE", "wb")) as full:
            for file in psutil.Process().open_files():
                if file.path.endswith(("metrics.jsonl", "media.jsonl", ".hvdtrain")):
                    self.real[file.fd] = os.dup(file.fd)
                    os.dup2(full.fileno(), file.fd)


def die_after_saving(last):
    """No later line is written, since that would bring the earlier ones along."""
    install = Store.install

    def installing(store, folder, step):
        install(store, folder, step)
        if step == last:
            os.kill(os.getpid(), signal.SIGKILL)

    Store.install, JsonLines.write = installing, lambda *_: signal.pause()


@contextlib.contextmanager
def room_for(size, file):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def steps_of(file):
    return [json.loads(line)["step"] for line in file.read_text().splitlines()]


def assert_no_gap(run):
    assert [line["step"] for line in run.steps] == STEPS
    assert events(run, "train/loss") == steps_of(run.path / "media.jsonl") == STEPS


def saved(run):
    return Store(run.path).steps()


@pytest.mark.parametrize("room", [0, 20])
@pytest.mark.parametrize("kind", [JsonLines, TensorBoard])
def test_refused_lines_come_before_the_next_one(tmp_path, kind, room):
    writer = kind(tmp_path, 0)
    writer.write({"step": 1, "loss": 1.0})
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    before = file.read_bytes()
    for step in (2, 3):
        with room_for(room, file), pytest.raises(OSError):
            writer.write({"step": step, "loss": 1.0})
    assert file.read_bytes() == before
    writer.write({"step": 4, "loss": 1.0})
    steps = steps_of(file) if kind is JsonLines else events(Run(tmp_path), "train/loss")
    assert steps == [1, 2, 3, 4]
    writer.close()


def test_a_refused_event_is_neither_lost_nor_cut(tmp_path):
    folder, file = RunFolder(tmp_path), tmp_path / "events.jsonl"
    folder.note_event("started", 0)
    with room_for(20, file), pytest.raises(OSError):
        folder.note_event("checkpoint", 1)
    folder.note_event("finished", 2)
    assert steps_of(file) == [0, 1, 2]


def test_a_refused_line_of_the_log_is_neither_lost_nor_cut(tmp_path):
    console, file = Console(bar=False), tmp_path / "train.log"
    console.copy_to(file)

    def say(text):
        console.emit(logging.makeLogRecord({"msg": text, "levelno": 20, "on_screen": False}))
        console.flush()

    say("first")
    with room_for(3, file):
        say("second")
    say("third")
    assert file.read_text() == "first\nsecond\nthird\n"


@pytest.mark.launches
@pytest.mark.parametrize(("ranks", "shard"), [(None, "none"), (2, "optimizer")])
def test_a_job_killed_after_its_first_save_with_room_leaves_no_gap(tmp_path, ranks, shard):
    words = [*BASE, f"train.shard={shard}", f"run.dir={tmp_path}/run"]
    killed = launch(*words, ranks=ranks, env={"ROOM_AT": "4", "THEN_DIE": "1"})
    assert "metrics.jsonl cannot be written" in killed.output, killed.output
    run = train(tmp_path / "run", *BASE)
    assert "resumes after step 4" in run.result.output
    assert_no_gap(run)
    assert run.sha == train(tmp_path / "unbroken", *BASE).sha


@pytest.mark.launches
@pytest.mark.parametrize(("ranks", "shard"), [(None, "none"), (2, "optimizer")])
def test_no_checkpoint_gets_ahead_of_the_metrics(tmp_path, ranks, shard):
    words = [*BASE, f"train.shard={shard}", f"run.dir={tmp_path}"]
    result = launch(*words, ranks=ranks, env={"ROOM_AT": "9"})
    assert result.status == 1 and "last checkpoint is missing" in result.output, result.output
    assert "The checkpoint of step 4 could not be written" in result.output
    assert saved(Run(tmp_path)) in ([], [2])  # that one was in the background as the disk filled
    assert_no_gap(train(tmp_path, *BASE))


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["not of space", "on another disk"])
def test_other_trouble_with_the_records_costs_no_checkpoint(tmp_path, monkeypatch, trouble):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        train(tmp_path, *BASE, "train.stop_after=1")
        if trouble == "not of space":
            monkeypatch.setenv("REFUSAL_MODE", "rb")
        elif Path(other).stat().st_dev == tmp_path.stat().st_dev:
            pytest.skip("The temporary folder is in /dev/shm, so there is no second disk.")
        else:
            shutil.move(tmp_path / "checkpoints", other)
            (tmp_path / "checkpoints").symlink_to(f"{other}/checkpoints")
        monkeypatch.setenv("ROOM_AT", "9")
        run = train(tmp_path, *BASE)
        assert saved(run) == [1, 2, 4, 6]
        assert "The end of metrics.jsonl is lost" in run.result.stderr
