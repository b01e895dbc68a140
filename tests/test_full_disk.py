"""A disk that is full for a while leaves no gap in a run's records."""

import contextlib
import json
import logging
import os
import resource
import signal

import psutil
import pytest
from harness import Run, events, launch, toy, train

import hvdtrain
from hvdtrain.checkpoint.directory import CheckpointDirectory
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.checkpoint.store import Store
from hvdtrain.monitor.console import Console
from hvdtrain.monitor.writers import JsonLines, TensorBoard

BASE = toy("pictures", "batch.size=8", "batch.per_step=2", "train.exact=true", "cluster.threads=1")
BASE += ["train.max_steps=6", "log.every_steps=1", "checkpoint.every_steps=2"]
BASE += ["checkpoint.keep_last=9", "eval.every_steps=6", "optim.fused=false"]
REFUSING = "hooks.disk._target_=test_full_disk.Refusing"
STEPS = [1, 2, 3, 4, 5, 6]


class Refusing(hvdtrain.Hook):
    """The records' files refuse all after step 3. $ROOM says when step 4's save finds room."""

    def on_step(self, run, metrics):
        run.log_text("note", str(run.step))
        if run.step == 2:  # no save has begun, whose own descriptors would be listed
            names = ("metrics.jsonl", "media.jsonl", ".hvdtrain")
            self.records = [f.fd for f in psutil.Process().open_files() if f.path.endswith(names)]
        if run.step == 3:
            self.refuse()

    def on_checkpoint(self, run):
        if run.step == 4 and (room := os.environ.get("ROOM")):
            self.die_after_this_save(room)

    def refuse(self):
        self.real = [os.dup(descriptor) for descriptor in self.records]
        with open("/dev/full", "wb") as full:
            for descriptor in self.records:
                os.dup2(full.fileno(), descriptor)

    def accept(self):
        for descriptor, real in zip(self.records, self.real, strict=True):
            os.dup2(real, descriptor)

    def die_after_this_save(self, room):
        install = Store.install

        def installing(store, folder, step):
            if step == 4:
                self.accept() if room == "after the tensors" else self.refuse()
            install(store, folder, step)
            if step == 4:
                os.kill(os.getpid(), signal.SIGKILL)

        # No later line is written, since that would bring the earlier ones along.
        Store.install, JsonLines.write = installing, lambda *_: signal.pause()
        if room == "before the tensors":
            self.accept()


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


def test_a_file_that_could_not_be_made_again_is_made_at_the_next_sync(tmp_path):
    writer, file = JsonLines(tmp_path, 0), tmp_path / "metrics.jsonl"
    writer.write({"step": 1})
    with room_for(-1, file), pytest.raises(OSError):
        file.unlink()
        writer.move_back()
    writer.write({"step": 2})
    writer.sync()
    assert steps_of(file) == [1, 2]
    writer.close()


@pytest.mark.launches
@pytest.mark.parametrize("room", ["before the tensors", "after the tensors"])
@pytest.mark.parametrize(("ranks", "shard"), [(None, "none"), (2, "optimizer")])
def test_a_job_killed_after_a_save_with_room_leaves_no_gap(tmp_path, ranks, shard, room):
    words = [*BASE, REFUSING, f"train.shard={shard}", f"run.dir={tmp_path}/run"]
    killed = launch(*words, ranks=ranks, env={"ROOM": room})
    assert "metrics.jsonl cannot be written" in killed.output, killed.output
    run = train(tmp_path / "run", *BASE, REFUSING)
    assert "resumes after step 4" in run.result.output
    assert [line["step"] for line in run.steps] == STEPS
    assert run.sha == train(tmp_path / "unbroken", *BASE).sha
    if room == "after the tensors":
        assert events(run, "train/loss") == steps_of(run.path / "media.jsonl") == STEPS


@pytest.mark.launches
def test_records_that_never_find_room_cost_no_checkpoint(tmp_path):
    result = launch(*BASE, REFUSING, f"run.dir={tmp_path}")
    assert result.status == 0 and "The end of metrics.jsonl is lost" in result.stderr
    assert Store(tmp_path).steps() == [2, 4, 6]


@pytest.mark.slow
def test_the_metrics_are_synced_before_each_checkpoint_appears(tmp_path, monkeypatch):
    synced, at_install, fsync, install = [0], {}, os.fsync, CheckpointDirectory.install

    def syncing(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("metrics.jsonl"):
            synced.append((tmp_path / "metrics.jsonl").read_text().count("\n"))
        fsync(descriptor)

    def installing(store, folder, step):
        at_install.setdefault(step, synced[-1])
        install(store, folder, step)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(CheckpointDirectory, "install", installing)
    train(tmp_path, *BASE)
    assert list(at_install) == [2, 4, 6]
    assert all(lines >= step for step, lines in at_install.items())
