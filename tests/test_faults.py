"""It never hangs, and nothing is lost."""

import re
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from harness import Job, Run, command, events, execute, hvdtrain, toy, train
from safetensors.torch import load_file

FAULTY = toy("pictures", "model._target_=toys.Faulty", "batch.size=8", "cluster.threads=1")
ENDLESS = [*FAULTY, "train.epochs=100000", "checkpoint.every_steps=2"]
PATIENCE = 4


def failure(tmp_path, faults, *overrides, ranks=3, launcher="mpi"):
    """Return the one report of a job that fails at step 3, and how long it took to end."""
    words = command(*ENDLESS, *overrides, f"run.dir={tmp_path}", ranks=ranks, launcher=launcher)
    with Job(words, env={"TOY_FAULTS": faults}) as job:
        job.until("step 1/")
        began = time.monotonic()
        result = job.wait(60)
    return report_of(result, tmp_path), job.started + result.seconds - began


def report_of(result, folder):
    assert result.status in (1, 128 + signal.SIGKILL), result.output
    assert result.output.count("Error: Rank") == 1, result.output
    summary = Run(folder).summary
    assert summary["status"] == "failed"
    report = summary["error"]["report"]
    assert report.splitlines()[0] in result.output and report in (folder / "train.log").read_text()
    return report


@pytest.mark.parametrize("launcher", ["mpi", "gloo"])
@pytest.mark.launches
def test_exception_ends_the_job_while_another_rank_sleeps(tmp_path, launcher):
    report, seconds = failure(tmp_path, "raise:2:3,sleep:0:3", launcher=launcher)
    assert f"Rank 2 ({socket.gethostname()}) failed at step 3, in the forward pass" in report
    assert "Examples in hand: picture-" in report and "ValueError: the toy broke" in report
    assert seconds < 15


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize(
    ("faults", "phrase"),
    [
        ("raise:all:3", "the toy broke"),
        ("kill:1:3,sleep:2:3", "Rank 1 (HOST) died"),
        ("kill:0:3", "Rank 0 (HOST) died"),
        ("exit:1:3", "SystemExit"),
        ("memory:1:3", "Memory ran out"),
    ],
)
@pytest.mark.launches
def test_every_kind_of_crash_gives_one_report(tmp_path, faults, phrase):
    report, seconds = failure(tmp_path, faults)
    assert phrase.replace("HOST", socket.gethostname()) in report and seconds < 15


@pytest.mark.parametrize(("rank", "ranks"), [(1, 3), (0, 2), (0, None)])
@pytest.mark.launches
def test_stuck_rank_is_named_with_its_line(tmp_path, rank, ranks):
    report, seconds = failure(
        tmp_path, f"sleep:{rank}:3", f"cluster.hang_timeout={PATIENCE}", ranks=ranks
    )
    assert report.startswith(f"Rank {rank} ") and "stuck at step 3, in the forward pass" in report
    assert "the line it is stuck on" in report and seconds < PATIENCE + 15


@pytest.mark.launches
def test_rank_that_holds_the_gil_is_named_and_its_stack_shown(tmp_path):
    settings = [*ENDLESS, f"cluster.hang_timeout={PATIENCE}", f"run.dir={tmp_path}"]
    result = hvdtrain(*settings, ranks=2, env={"TOY_FAULTS": "gil:1:3"})
    assert "Rank 1" in report_of(result, tmp_path) and "in misbehave" in result.output


@pytest.mark.launches
def test_frozen_rank_0_is_named_by_the_others(tmp_path):
    words = command(*ENDLESS, f"cluster.hang_timeout={PATIENCE}", f"run.dir={tmp_path}", ranks=3)
    with Job(words) as job:
        job.until("step 1/")
        job.ranks()[0].suspend()
        report = report_of(job.wait(PATIENCE + 15), tmp_path)
    assert report.startswith("Rank 0 ") and "went silent" in report


@pytest.mark.usefixtures("each_device")
@pytest.mark.launches
def test_dead_loader_worker_ends_the_job(tmp_path):
    with Job(command(*ENDLESS, "loader.workers=1", f"run.dir={tmp_path}", ranks=2)) as job:
        job.until("step 1/")
        job.workers(1)[-1].kill()
        report = report_of(job.wait(15), tmp_path)
    assert report.startswith("Rank 1 ") and "worker" in report


@pytest.mark.launches
def test_watchdog_ignores_those_without_the_token(tmp_path):
    with Job(command(*ENDLESS, f"run.dir={tmp_path}", ranks=2)) as job:
        job.until("step 1/")
        first, second = (job.ranks()[rank].net_connections("tcp4") for rank in (0, 1))
        listening = {each.laddr for each in first if each.status == psutil.CONN_LISTEN}
        (hub,) = {e.raddr for e in second if e.raddr in listening and e.raddr.ip == "127.0.0.1"}
        for hello in (b'{"token": "guess", "rank": 1}\n{"failure": {}}\n', b"GET /\n", b"[1]\n"):
            with socket.create_connection(hub, timeout=10) as stranger:
                assert b"hvdtrain" in stranger.recv(200)
                stranger.sendall(hello)
                assert stranger.recv(200) == b""
        job.process.send_signal(signal.SIGUSR1)
        assert job.wait().status == 0, job.output
    summary = Run(tmp_path).summary
    assert (summary["reason"], summary["checkpoint"]) == ("a signal", summary["step"])


@pytest.mark.launches
def test_rank_that_never_starts_ends_the_job():
    late = '[ "$OMPI_COMM_WORLD_RANK" = 1 ] && exec sleep 1000; exec "$@"'
    words = ["horovodrun", "-np", 2, "sh", "-c", late, "sh", *command("cluster.start_timeout=2")]
    with Job(words) as job:
        result = job.wait(60)
    assert result.status != 0 and result.output.count("cluster.start_timeout") == 1
    assert " died " not in result.output


@pytest.mark.launches
def test_rank_that_dies_while_the_ranks_connect_is_named_alone():
    late = '[ "$OMPI_COMM_WORLD_RANK" = 2 ] && exec sleep 1000; exec "$@"'
    with Job(["horovodrun", "-np", 3, "sh", "-c", late, "sh", *command()]) as job:

        def are_connecting():
            maps = [Path(f"/proc/{rank.pid}/maps").read_text() for rank in job.ranks().values()]
            return sum("libmpi" in each for each in maps) == 2

        job.until(are_connecting)
        job.ranks()[1].kill()
        result = job.wait(60)
    assert result.status != 0 and result.output.count(" died ") == 1, result.output
    assert re.search(r"Rank 1 \(.*\) died while the ranks were connecting", result.output)


def test_time_limit_pauses_the_run(tmp_path):
    summary = train(tmp_path, *ENDLESS, "train.max_minutes=0.01", ranks=2).summary
    assert (summary["status"], summary["reason"]) == ("paused", "train.max_minutes")
    assert summary["checkpoint"] == summary["step"] > 0


@pytest.mark.launches
def test_killed_and_damaged_runs_resume_with_each_step_recorded_once(tmp_path):
    settings = [*FAULTY, "train.exact=true", "batch.per_step=2", "train.epochs=8"]
    settings += ["checkpoint.every_steps=5", "log.every_steps=1"]
    unbroken, run = train(tmp_path / "unbroken", *settings), Run(tmp_path / "run")
    words = command(*settings, f"run.dir={run.path}", ranks=2)
    with Job(words, env={"TOY_FAULTS": "sleep:1:19"}) as job:
        job.until(lambda: '"step": 18' in _text(run))
        job.process.terminate()
        job.wait(30)
    newest = run.checkpoints[-1] / "state.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1])
    resumed = train(run.path, *settings)
    assert "is damaged" in resumed.result.stderr and resumed.sha == unbroken.sha
    timed = dict.fromkeys(("time", "speed", "noise_scale"))
    assert [line | timed for line in run.lines] == [line | timed for line in unbroken.lines]
    assert events(run, "train/loss") == list(range(1, 49))


def _text(run):
    file = run.path / "metrics.jsonl"
    return file.read_text() if file.exists() else ""


@pytest.mark.parametrize("exact", [False, True])
def test_non_finite_loss_is_named_and_reaches_no_state(tmp_path, exact):
    settings = toy("pictures", "data.train.poisoned=[7]", "batch.size=8", f"train.exact={exact}")
    run = train(
        tmp_path, *settings, "optim=adam", "train.epochs=2", "data.val.poisoned=[1]", ranks=3
    )
    warnings = [line for line in run.result.stderr.splitlines() if "non-finite loss" in line]
    assert len(warnings) == 2 and all("rank" in w and "picture-7.png" in w for w in warnings)
    assert (run.summary["skipped_steps"], run.summary["best"]) == (2, None)
    assert all(tensor.isfinite().all() for tensor in run.weights.values())
    assert run.weights["layers.1.num_batches_tracked"] == 6
    state = load_file(run.checkpoints[-1] / "state.safetensors")
    assert all(torch.isfinite(tensor).all() for tensor in state.values())
    assert {tensor.item() for name, tensor in state.items() if ".step#" in name} == {6}


def test_too_many_bad_steps_in_a_row_end_the_run(tmp_path):
    settings = toy("pictures", "model.gain=inf", "train.max_bad_steps=3", f"run.dir={tmp_path}")
    hvdtrain(*settings, ranks=2).refused("3 steps in a row", "up to step 3", status=1)
    assert Run(tmp_path).summary["status"] == "failed"


@pytest.mark.launches
def test_unreadable_example_stops_the_job_unless_allowed(tmp_path):
    settings = toy("pictures", "data.train.broken=[5,9]", "train.epochs=2", "log.every_steps=1")
    result = hvdtrain(*settings, "loader.workers=1", f"run.dir={tmp_path}/a", ranks=2)
    result.refused("truncated file", "loader.max_unreadable")
    assert "example picture-5.png" in result.output or "example picture-9.png" in result.output
    hvdtrain(*settings, "loader.max_unreadable=1", f"run.dir={tmp_path}/b").refused("2 unreadable")
    run = train(tmp_path / "c", *settings, "loader.max_unreadable=2", ranks=2)
    assert sorted(run.summary["unreadable"]) == ["picture-5.png", "picture-9.png"]
    assert sum(line["examples"] for line in run.steps) == 2 * 94


HALF_STARTED_WORKER = """
import os, sys, time
from multiprocessing import forkserver
from hvdtrain.children import fork_server

fork_server()
answers, pipe = forkserver.connect_to_new_process([])
forkserver.read_signed(answers)
os.write(pipe, sys.argv[1].encode())
if sys.argv[2] == "alive":
    os.close(pipe)
    forkserver.read_signed(answers)
os._exit(0)
"""


@pytest.mark.launches
@pytest.mark.parametrize(("sent", "rank"), [("", "dead"), ("(X", "dead"), ("", "alive")])
def test_starting_worker_is_quiet_only_if_its_rank_has_gone(sent, rank):
    result = execute([sys.executable, "-c", HALF_STARTED_WORKER, sent, rank])
    assert ("Traceback" in result.output) == (rank == "alive"), result.output
