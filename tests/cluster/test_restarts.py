"""Faults on three hosts."""

import pytest
import s3
from chaos import campaign
from cluster_jobs import finish, start
from harness import Run, command, toy, train

SETTINGS = toy("pictures", "model._target_=toys.Faulty", "batch.size=8", "train.exact=true")
SETTINGS += ["train.epochs=40", "checkpoint.every_steps=3", "cluster.hang_timeout=4"]
LAUNCH = ["launch", "cluster.hosts=[server2:1,server3:1,server4:1]", "launch.backoff=1", *SETTINGS]
PACE = {"TOY_PACE": "0.03"}
SLICE = ["kill in a save", "kill in a prune", "kill in an upload", "kill at start-up"]
SLICE += ["fill rank 0's disk", "NaN weights", "lose both disks"]


@pytest.mark.timeout(900)
def test_a_slice_of_the_chaos_campaign(cluster):
    if reason := s3.why_unavailable():
        pytest.skip(reason)
    with campaign(cluster, seed=1, steps=200) as done:
        done.go(len(SLICE), SLICE)
    assert done.runs >= 1 and set(done.seconds) == set(SLICE)


def test_launch_goes_on_without_a_lost_host_and_takes_it_back(cluster, tmp_path):
    run = Run(tmp_path / "run")
    with start(cluster, command(*LAUNCH, f"run.dir={run.path}"), env=PACE) as job:
        job.until("step 8  val")
        cluster.cut("server3")
        job.until("2 ranks on 2 hosts")
        job.until(
            lambda: job.output.count("resumes after") == 1 and job.output.count("  loss ") > 1
        )
        cluster.mend("server3")
        job.ranks()[1].kill()
        result = job.wait()
    assert result.status == 0 and result.output.count("3 ranks on 3 hosts") == 2, result.output
    assert run.sha == train(tmp_path / "unbroken", *SETTINGS, "batch.per_step=3").sha


def test_launch_finishes_without_rank_0s_host_if_the_folder_is_shared(cluster, tmp_path):
    run = Run(tmp_path / "run")
    with start(cluster, command(*LAUNCH, f"run.dir={run.path}"), env=PACE) as job:
        job.until("step 8  val")
        cluster.cut("server2")
        result = job.wait()
    assert result.status == 0 and run.summary["world_size"] == 2, result.output
    assert run.sha == train(tmp_path / "unbroken", *SETTINGS, "batch.per_step=3").sha


def test_launch_never_starts_afresh_when_the_folder_is_lost_with_its_host(cluster):
    folder = cluster.private / "run"
    words = command(*LAUNCH, f"run.dir={folder}", "launch.max_restarts=1")
    with start(cluster, words, env=PACE) as job:
        job.until("step 8  val")
        cluster.cut("server2")
        result = job.wait()
    assert result.status == 1 and "would start from step 0" in result.output, result.output
    assert not cluster.path("server3", folder).exists()


def test_an_exception_at_start_up_on_other_hosts_is_restarted_only_once(cluster, tmp_path):
    (tmp_path / "broken.py").write_text("def model(**_): raise RuntimeError('broken')")
    settings = ["model._target_=broken.model", f"run.dir={tmp_path}/run"]
    words = command(*LAUNCH[:3], *settings)
    result = finish(cluster, words, cwd=tmp_path)
    assert result.status == 1 and result.output.count("Restart ") == 1, result.output
    assert "in the same way" in result.output and "hvdtrain-failure" not in result.output
