"""`breakpoint()` stops one rank, and the watchdog waits."""

import os
import sys
import time
from dataclasses import replace

import pytest
from harness import LAUNCHERS, Job, Run, command, execute, hvdtrain, launch, toy, train

from hvdtrain.distributed.debugging import keyboard
from hvdtrain.distributed.watchdog.heartbeat import Heartbeat, Limits, verdict
from hvdtrain.rank_label import labelled_output

HANG_TIMEOUT = 3
SMALL = toy("pictures", "train.max_steps=3", "batch.size=4", "batch.per_step=2", "train.exact=true")
SMALL += ["cluster.threads=1", "log.tensorboard=false"]
STOPPING = [*SMALL, "model._target_=debugged.Stopping", f"cluster.hang_timeout={HANG_TIMEOUT}"]
STOPPED = "-> answer = 41 + 1" if sys.version_info < (3, 13) else "-> breakpoint()"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain") / "run", *SMALL).sha


@pytest.mark.launches
@pytest.mark.parametrize(
    ("launcher", "rank"), [(None, 0), ("mpi", 0), ("mpi", 1), ("gloo", 1)], ids=str
)
def test_a_job_held_longer_than_the_hang_timeout_finishes_with_the_same_weights(
    tmp_path, undisturbed, launcher, rank
):
    words = [*STOPPING, f"run.dir={tmp_path}", f"cluster.debug_rank={rank}"]
    with Job(command(*words, ranks=launcher and 2, launcher=launcher), terminal=True) as job:
        job.until(STOPPED)
        if launcher == "mpi" and rank == 0:  # which silences the watchdog's own thread
            job.type(f"hold_the_gil({HANG_TIMEOUT + 3})\n")
        else:
            time.sleep(HANG_TIMEOUT + 1.5)
        if not launcher:
            job.type("\x03")
            job.until("KeyboardInterrupt")
        job.type("next\nnext\nprint('on', toys.RANK, 'it is', answer)\n")
        job.until(f"on {rank} it is 42")
        job.type("continue\n")
        result = job.wait()
    assert result.status == 0, result.output
    assert Run(tmp_path).summary["status"] == "finished" and Run(tmp_path).sha == undisturbed
    assert result.output.count("Stopped at a breakpoint") == 1
    assert "most recent call" not in result.output and "skipped the" not in result.output
    if launcher:
        assert "[rank 1] rank 1 is here" in result.output and "[rank 0]" not in result.output


@pytest.mark.launches
def test_the_watchdog_works_again_after_continue(tmp_path):
    words = [*STOPPING, f"run.dir={tmp_path}", "cluster.debug_rank=1"]
    result = launch(*words, ranks=2, stdin=b"self.hangs = True\ncontinue\n")
    assert result.status == 1 and "is stuck at step 2" in result.output, result.output
    assert Run(tmp_path).summary["error"]["rank"] == 1


@pytest.mark.launches
def test_a_rank_that_dies_while_another_is_held_ends_the_job(tmp_path):
    with Job(command(*STOPPING, f"run.dir={tmp_path}", ranks=2), terminal=True) as job:
        job.until(STOPPED)
        job.ranks()[1].kill()
        result = job.wait(30)
    assert result.status != 0 and "Rank 1 (" in result.output, result.output


@pytest.mark.launches
def test_launch_passes_commands_on_and_does_not_restart_after_quit(tmp_path):
    words = [*STOPPING, f"run.dir={tmp_path}", "cluster.hosts=[localhost:2]"]
    with Job(command("launch", *words, "cluster.debug_rank=1"), terminal=True) as job:
        job.until("(Pdb) ")
        job.type("p 100 + toys.RANK\n")
        job.until("101\n")
        job.type("quit\n")
        result = job.wait()
    result.refused("ended from the debugger")
    for noise in ("Restart", "<stdout>", "<stderr>", "hvdtrain-input", "hvdtrain-failure"):
        assert noise not in result.output


@pytest.mark.launches
@pytest.mark.parametrize("rank", [0, 1])
def test_under_launch_any_prompt_gets_the_terminal_and_other_code_no_input(tmp_path, rank):
    words = [*SMALL, f"run.dir={tmp_path}", "cluster.hosts=[localhost:2]"]
    words += ["hooks.it._target_=debugged.PostMortem", f"hooks.it.rank={rank}"]
    with Job(command("launch", *words, f"cluster.debug_rank={rank}"), terminal=True) as job:
        job.until("read: ['', '']")
        job.type("p 100 + toys.RANK\ncontinue\n")
        result = job.wait()
    assert result.status == 0 and f"10{rank}\n" in result.output, result.output


@pytest.mark.launches
def test_quit_ends_a_whole_sweep(tmp_path):
    result = execute(command("-m", *STOPPING, f"run.dir={tmp_path}", "seed=1,2"), stdin=b"quit\n")
    result.refused("ended from the debugger")
    assert "Job 2" not in result.output


@pytest.mark.launches
def test_a_breakpoint_in_an_import_does_not_stop_a_batch_job(tmp_path):
    (tmp_path / "early.py").write_text("from toys import ConvNet\nbreakpoint()\n")
    words = [*SMALL, "model._target_=early.ConvNet", f"run.dir={tmp_path}/run"]
    path = f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    result = execute(command(*words), env={"PYTHONPATH": path})
    assert result.status == 0 and "early.py:2 is skipped" in result.output, result.output


@pytest.mark.launches
def test_a_forgotten_breakpoint_does_not_stop_a_batch_job(tmp_path, undisturbed):
    words = [*SMALL, "model._target_=debugged.Forgotten", f"run.dir={tmp_path}"]
    result = launch(*words, "cluster.debug_rank=1", ranks=2)
    assert result.status == 0 and Run(tmp_path).sha == undisturbed, result.output
    assert (tmp_path / "train.log").read_text().count("skips all breakpoints") == 1


@pytest.mark.launches
def test_a_skipped_breakpoint_says_once_how_to_stop_there(tmp_path):
    words = [*SMALL, "model._target_=debugged.OnRankOne", f"run.dir={tmp_path}"]
    words += ["data.train._target_=debugged.StoppingPictures", "loader.workers=1"]
    result = launch(*words, ranks=2)
    assert result.status == 0, result.output
    assert result.output.count("set cluster.debug_rank=1") == 1
    assert "[rank 1] Warning: The breakpoint at" in result.output
    assert "set loader.workers=0" in result.output


@pytest.mark.launches
def test_the_library_eval_and_check_stop_too(tmp_path):
    typed = b"p 'hook', run.step\ncontinue\np 'eval', self.training\n"
    result = execute([sys.executable, "debugged.py", tmp_path], stdin=typed)
    assert "ended: finished 0 0" in result.stdout, result.output
    assert "('hook', 0)" in result.stdout and "('eval', False)" in result.stderr
    assert result.output.count("Stopped at a breakpoint") == 3
    assert result.output.count("skips all breakpoints") == 2


@pytest.mark.launches
@pytest.mark.parametrize("launcher", ["mpi", "gloo"])
def test_our_horovodrun_adds_no_tags_and_still_writes_each_ranks_file(tmp_path, launcher):
    start = [*LAUNCHERS[launcher], 2, "--output-filename", tmp_path / "out"]
    result = execute([*start, "sh", "-c", "echo hello; cat"], stdin=b"typed\n")
    assert sorted(result.stdout.splitlines()) == ["hello", "hello", "typed"], result.output
    written = [file.read_text() for file in sorted(tmp_path.rglob("*out")) if file.is_file()]
    assert written == ["hello\ntyped\n", "hello\n"]


def test_a_debug_rank_that_the_job_lacks_is_refused(tmp_path):
    result = hvdtrain(*SMALL, f"run.dir={tmp_path}", "cluster.debug_rank=2", ranks=2)
    result.refused("cluster.debug_rank is 2", "ranks are 0 to 1")


def test_input_that_stays_open_and_silent_is_given_up(monkeypatch):
    monkeypatch.setattr(keyboard, "FIRST_SECONDS", 0.1)
    own, (reading, writing) = os.dup(0), os.pipe()
    os.dup2(reading, 0)
    try:
        with pytest.raises(EOFError, match="no command came"):
            keyboard.Keyboard().read_line()
    finally:
        os.dup2(own, 0)
        for descriptor in (own, reading, writing):
            os.close(descriptor)


def test_a_held_rank_excuses_waiting_but_not_another_ranks_silence():
    idle, limits = Heartbeat(7, "forward", idle=99, long_running=False), Limits(60, 600)
    ranks = [idle, replace(idle, held=True), idle]
    assert verdict(ranks, [0, 599, 0], list("abc"), limits) is None
    assert verdict(ranks, [0, 99, 61], list("abc"), limits).rank == 2
    assert verdict(ranks, [0, 601, 0], list("abc"), limits).rank == 1


def test_each_line_of_another_rank_is_labelled_once(capsys):
    with labelled_output(3):
        print("a", "b\nc", end="")
        print("d\n")
        sys.stderr.writelines(["x", "y\n"])
    print("e")
    assert capsys.readouterr() == ("[rank 3] a b\n[rank 3] cd\n\ne\n", "[rank 3] xy\n")
