"""A stop, a crash or a stall at an awkward moment loses nothing and is called what it is."""

import contextlib
import os
import re
import signal
import socket
import time

import psutil
import pytest
from harness import Job, Run, command, events, hvdtrain, toy, train
from toys import Pictures

from hvdtrain.data import reading
from hvdtrain.data.plan import Microbatch
from hvdtrain.data.source import Source

BASE = toy("pictures", "batch.size=8", "batch.per_step=3", "train.exact=true", "cluster.threads=1")
BASE += ["train.epochs=2", "log.every_steps=1"]
ENDLESS = [*BASE, "model._target_=toys.Faulty", "train.epochs=100000"]


@pytest.fixture
def evaluated(tmp_path):
    """Return settings whose evaluation obeys an order, and a hook and schedule that follow it."""

    def settings(order, last=0):
        (tmp_path / "orders").write_text(order)
        model = [f"model={{_target_:mishaps.Evaluated,orders:{tmp_path}/orders,last:{last}}}"]
        following = ["schedule.shape=plateau", "hooks.thaw={_target_:toys.Thaw,after:2}"]
        return [*BASE, *model, *following, "data.val.count=480"]

    return settings


def assert_resumes_as_if_unbroken(folder, settings, **options):
    resumed, unbroken = train(folder, *settings, **options), train(f"{folder}-2", *settings)
    assert "resumes after step 4" in resumed.result.stdout and resumed.sha == unbroken.sha
    assert [line.get("val") for line in resumed.lines] == [x.get("val") for x in unbroken.lines]
    assert events(resumed, "val/loss") == [4, 8]
    assert resumed.summary["best"] == unbroken.summary["best"]


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("order", ["raise", "kill"])
@pytest.mark.launches
def test_a_crash_in_an_evaluation_loses_no_step(tmp_path, evaluated, order):
    settings, folder = evaluated(order, last=1), tmp_path / "run"
    assert hvdtrain(*settings, f"run.dir={folder}", ranks=2, launcher="mpi").status
    assert_resumes_as_if_unbroken(folder, settings, ranks=3)


@pytest.mark.parametrize(
    ("order", "ranks", "last", "reason"),
    [
        ("signal", None, 0, "a signal"),
        ("signal", 3, 2, "a signal"),
        ("file", 2, 0, "hvdtrain stop"),
    ],
)
@pytest.mark.launches
def test_a_stop_cuts_an_evaluation_short_on_every_rank(
    tmp_path, evaluated, order, ranks, last, reason
):
    folder = tmp_path / "run"
    settings = evaluated(str(folder) if order == "file" else order, last)
    run = train(folder, *settings, "checkpoint.every_steps=99", ranks=ranks, launcher="mpi")
    assert (run.summary["status"], run.summary["reason"]) == ("paused", reason)
    assert run.summary["checkpoint"] == 4 and not any("val" in line for line in run.lines)
    assert_resumes_as_if_unbroken(folder, settings)


@pytest.mark.launches
def test_a_run_whose_last_evaluation_was_cut_short_is_not_finished(tmp_path, evaluated):
    settings = [*evaluated("signal"), "train.epochs=1"]
    assert train(tmp_path / "run", *settings, launcher="mpi").summary["status"] == "paused"
    summary = train(tmp_path / "run", *settings).summary
    assert (summary["status"], summary["step"], summary["best"]["step"]) == ("finished", 4, 4)


def test_on_checkpoint_comes_once_in_a_step_and_after_its_evaluation(tmp_path):
    said = train(tmp_path, *BASE, "hooks.keep._target_=mishaps.KeepsScores").result.stdout
    assert re.findall(r"saving step (\d+), scored at (\d+)", said) == [("4", "4"), ("8", "8")]


def test_an_evaluation_writes_no_tensor_a_second_time(tmp_path, monkeypatch):
    from hvdtrain.checkpoint import format as layout

    written, save = [], layout.save_tensors
    monkeypatch.setattr(layout, "save_tensors", lambda *a: written.append(a[1].name) or save(*a))
    run = train(tmp_path, *BASE)
    assert written.count(layout.WEIGHTS) == 2
    assert layout.read_manifest(run.checkpoints[-1])["score"] == run.summary["val"]["loss"]


@pytest.mark.parametrize(
    ("kind", "phrases"),
    [
        ("panic", ["Panic: the tokenizer panicked"]),
        ("long", ["ValueError: the start", "characters left out", "the end"]),
        ("mute", ["mishaps.Mute"]),
    ],
)
@pytest.mark.launches
def test_any_exception_on_one_rank_is_reported_at_once(tmp_path, kind, phrases):
    model = f"model={{_target_:mishaps.Raising,kind:{kind}}}"
    result = hvdtrain(*BASE, model, f"run.dir={tmp_path}", ranks=2, launcher="mpi", timeout=60)
    report = Run(tmp_path).summary["error"]["report"]
    assert result.status == 1 and report.startswith("Rank 1 ") and "failed at step 3" in report
    assert all(phrase in report for phrase in phrases) and len(result.output) < 50_000


@pytest.fixture
def stale(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_RETRIES", (0, 0, 0))

    def settings(times, wrapped=False):
        (tmp_path / "count").write_text(str(times))
        node = f"{{_target_:mishaps.Stale,count_file:{tmp_path}/count,wrapped:{wrapped}}}"
        return [*BASE, f"data.train={node}", "batch.shuffle=false"]

    return settings


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_stale_file_handle_is_tried_again_and_changes_no_result(tmp_path, stale, wrapped):
    shaken = train(tmp_path / "a", *stale(3, wrapped))
    assert (tmp_path / "count").read_text() == "0" and not shaken.summary["unreadable"]
    assert shaken.sha == train(tmp_path / "b", *stale(0, wrapped)).sha
    result = hvdtrain(*stale(999, wrapped), f"run.dir={tmp_path}/c")
    result.refused(
        "picture-50.png", "Stale file handle", "in 4 tries", "may be temporary", status=1
    )


def test_an_outage_costs_a_microbatch_one_set_of_waits(monkeypatch):
    def unreachable(self, index):
        raise ConnectionError("the server has gone")

    waits, source = [], Source(Pictures(), "data.train")
    monkeypatch.setattr(Pictures, "__getitem__", unreachable)
    monkeypatch.setattr(reading.time, "sleep", waits.append)
    loaded = reading.Reader(source, seed=0, split=1)[Microbatch(0, 0, list(range(32)))]
    assert len(loaded.unreadable) == 32 and len(waits) == 3


@pytest.mark.launches
def test_launch_restarts_for_as_long_as_a_file_handle_stays_stale(tmp_path, stale):
    settings = [*stale(9), "loader.workers=1", "launch.backoff=0", f"run.dir={tmp_path}/run"]
    result = hvdtrain("launch", *settings, launcher="mpi")
    assert result.status == 0 and result.output.count("Restart ") == 2, result.output


@pytest.mark.parametrize(
    ("fault", "split"), [("none", 1), ("shape", 1), ("shape", 4), ("panic", 1)]
)
def test_an_example_that_fails_in_collate_is_named_and_can_be_skipped(tmp_path, fault, split):
    common = [*BASE, f"batch.split={split}", "model._target_=mishaps.Line", "optim.lr=0.001"]
    settings = [*common, f"data.train={{_target_:mishaps.Uneven,fault:{fault}}}"]
    result = hvdtrain(*settings, f"run.dir={tmp_path}/a")
    assert result.status == 2 and "cannot read example picture-50.png" in result.stderr
    run = train(tmp_path / "b", *settings, "loader.max_unreadable=1", ranks=2)
    plain = train(tmp_path / "c", *common, "data.train.broken=[50]", "loader.max_unreadable=1")
    assert list(run.summary["unreadable"]) == ["picture-50.png"] and run.sha == plain.sha


def test_a_bug_in_collate_is_blamed_on_no_example(tmp_path):
    settings = [*BASE, "data.train={_target_:mishaps.Uneven,fault:bug}", "loader.max_unreadable=99"]
    result = hvdtrain(*settings, f"run.dir={tmp_path}")
    assert result.status and "a bug in collate" in result.stderr, result.output
    assert "is skipped" not in result.stderr


@pytest.mark.launches
def test_stop_between_two_attempts_ends_launch_and_a_later_one_runs(tmp_path):
    settings = ["launch", *BASE, "model._target_=toys.Faulty", f"run.dir={tmp_path}"]
    with Job(command(*settings, "launch.backoff=300"), env={"TOY_FAULTS": "raise:0:6"}) as job:
        job.until("Restart 1 of")
        assert "launch is restarting it" in hvdtrain("status", tmp_path).stdout
        assert "Stopped. The last checkpoint is step 4" in hvdtrain("stop", tmp_path).stdout
        result = job.wait(20)
    assert result.status == 0 and result.output.count("Run folder") == 1
    assert "No job is running" in hvdtrain("stop", tmp_path).stdout
    assert hvdtrain(*settings, launcher="mpi").status == 0
    assert Run(tmp_path).summary["status"] == "finished"


@pytest.mark.launches
def test_stop_while_the_next_attempt_starts_is_not_forgotten(tmp_path):
    words = command("launch", *ENDLESS, "launch.backoff=0", f"run.dir={tmp_path}/run")
    with Job(words, env={"TOY_FAULTS": "raise:0:6", "TOY_ONCE": f"{tmp_path}/once"}) as job:
        job.until(lambda: job.output.count("horovodrun -np") == 2)
        hvdtrain("stop", tmp_path / "run", "--no-wait")
        assert job.wait(60).status == 0
    assert Run(tmp_path / "run").summary["reason"] == "hvdtrain stop"


@pytest.mark.launches
def test_a_lone_process_survives_being_suspended_but_not_holding_the_gil(tmp_path):
    settings = [*ENDLESS, "cluster.hang_timeout=2", f"run.dir={tmp_path}"]
    with Job(command(*settings)) as job:
        job.until("step 1/")
        job.process.send_signal(signal.SIGSTOP)
        time.sleep(9)
        job.process.send_signal(signal.SIGCONT)
        time.sleep(1.5)
        job.process.send_signal(signal.SIGUSR1)
        result = job.wait()
    assert result.status == 0 and "most recent call" not in result.stderr, result.output
    step = Run(tmp_path).summary["step"] + 2
    result = hvdtrain(*settings, env={"TOY_FAULTS": f"gil:0:{step}"}, timeout=60)
    assert result.status and "holds the GIL" in result.stderr and "in misbehave" in result.stderr


@pytest.mark.parametrize("hook", ["DiesRecording", "AbortedByMpi"])
@pytest.mark.launches
def test_rank_0_is_not_blamed_when_another_ranks_fault_takes_it_down(tmp_path, hook):
    settings = [*ENDLESS, f"hooks.die._target_=mishaps.{hook}", f"run.dir={tmp_path}"]
    result = hvdtrain(*settings, ranks=3, launcher="mpi", env={"TOY_FAULTS": "raise:2:3"})
    assert re.findall(r"Error: (Rank \d)", result.output) == ["Rank 2"], result.output


@pytest.mark.launches
def test_a_stalled_log_stops_neither_training_nor_the_watchdog(tmp_path):
    os.mkfifo(tmp_path / "train.log")  # opening it blocks, as on a disk that has gone
    settings = [*ENDLESS, "cluster.hang_timeout=4", f"run.dir={tmp_path}"]
    result = hvdtrain(*settings, ranks=2, env={"TOY_FAULTS": "sleep:1:9"}, timeout=60)
    assert "Rank 1" in result.stderr and "is stuck at step 9" in result.stderr, result.output
    assert Run(tmp_path).summary["status"] == "failed"


@pytest.mark.launches
def test_planning_a_long_epoch_is_no_hang(tmp_path):
    script = """
import sys, time
from hvdtrain.cli import main
from hvdtrain.data.plan import EpochPlan

plan = EpochPlan._epoch
EpochPlan._epoch = lambda self, number: time.sleep(4 * (number == 1)) or plan(self, number)
sys.exit(main())
"""
    words = [command()[0], "-c", script, *BASE, "cluster.hang_timeout=2", f"run.dir={tmp_path}"]
    with Job(words) as job:
        assert job.wait().status == 0, job.output


@pytest.mark.launches
def test_idle_connections_to_the_watchdog_are_few_and_brief(tmp_path):
    with Job(command(*ENDLESS, f"run.dir={tmp_path}", ranks=2)) as job, contextlib.ExitStack() as s:
        job.until("step 1/")
        first = job.ranks()[0]
        listening = {e.laddr for e in first.net_connections() if e.status == psutil.CONN_LISTEN}
        theirs = {each.raddr for each in job.ranks()[1].net_connections("tcp4")}
        (hub,) = (address for address in listening & theirs if address.ip == "127.0.0.1")
        before = first.num_fds()
        for _ in range(200):
            (stranger := s.enter_context(socket.create_connection(hub, timeout=30))).recv(200)
        assert first.num_fds() < before + 30
        assert stranger.recv(200) == b""
        job.process.send_signal(signal.SIGUSR1)
        assert job.wait().status == 0, job.output
