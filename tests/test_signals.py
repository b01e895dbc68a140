"""A signal saves and pauses, though it reaches the loader's processes too."""

import os
import signal

import pytest
from harness import DAWDLING, Job, Run, command


def paused_cleanly(job, folder):
    result, summary = job.wait(), Run(folder).summary
    assert result.status == 0 and "Traceback" not in result.output, result.output
    assert (summary["reason"], summary["checkpoint"]) == ("a signal", summary["step"])


@pytest.mark.usefixtures("standin_gpus")
@pytest.mark.parametrize("phase", ["in a step", "in an evaluation"])
@pytest.mark.parametrize("launcher", ["horovodrun", "launch"])
def test_sigusr1_saves_with_loader_workers(tmp_path, launcher, phase):
    settings = [*DAWDLING, f"run.dir={tmp_path}"]
    launch = command("launch", "cluster.hosts=[localhost:2]", *settings)
    with Job(launch if launcher == "launch" else command(*settings, ranks=2)) as job:
        job.until(phase)
        job.process.send_signal(signal.SIGUSR1)
        paused_cleanly(job, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.launches
def test_signal_to_a_lone_process_and_all_its_helpers_saves(tmp_path, number):
    writer = f"log.writers.diary={{_target_:toys.Diary,file:{tmp_path}/diary}}"
    with Job(command(*DAWDLING, writer, f"run.dir={tmp_path}/run")) as job:
        job.until("in a step")
        os.killpg(job.process.pid, number)
        paused_cleanly(job, tmp_path / "run")
    assert (tmp_path / "diary").read_text().endswith('"paused"]')
