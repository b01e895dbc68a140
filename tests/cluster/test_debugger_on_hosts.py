"""The prompt of a rank on another host appears where the job was started."""

import time

import pytest
from cluster_jobs import on_hosts
from harness import TESTS, Job, Run, toy


@pytest.mark.launches
def test_a_rank_on_another_host_reads_the_terminal_that_started_the_job(cluster, tmp_path):
    words = toy("pictures", "model._target_=debugged.Stopping", "train.max_steps=3", "batch.size=4")
    words += [f"run.dir={tmp_path}", "cluster.hang_timeout=3", "cluster.debug_rank=1"]
    start = on_hosts(*words, "cluster.threads=1", hosts=("server2", "server3"))
    with Job(cluster.command(start, cwd=TESTS), terminal=True) as job:
        job.until("(Pdb) ")
        time.sleep(4.5)
        job.type("p 'on ' + toys.socket.gethostname()\n")
        job.until("'on server3'")
        job.type("continue\n")
        result = job.wait()
    assert result.status == 0 and Run(tmp_path).summary["status"] == "finished", result.output
