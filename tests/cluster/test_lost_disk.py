"""Three hosts with private disks, of which rank 0's is destroyed."""

import json

import pytest
import s3
from cluster_jobs import finish, on_hosts, start
from harness import Run, command, toy, train

from hvdtrain.checkpoint.store import Store

SETTINGS = toy("pictures", "model._target_=toys.Faulty", "batch.size=8", "train.exact=true")
SETTINGS += ["train.epochs=40", "checkpoint.every_steps=3", "cluster.hang_timeout=6"]
SETTINGS += ["log.every_steps=1"]
LAUNCH = ["launch", "cluster.hosts=[server2:1,server3:1,server4:1]", "launch.backoff=1", *SETTINGS]
PACE = {"TOY_PACE": "0.03"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *SETTINGS, "batch.per_step=3")


def destroy_mid_run(cluster, backup, unbroken, env=PACE):
    folder = cluster.private / "run"
    with start(cluster, command(*LAUNCH, backup, f"run.dir={folder}"), env=env) as job:
        job.until("step 40  val")
        cluster.destroy("server2")
        result = job.wait()
    run = Run(cluster.path("server3", folder))
    assert result.status == 0 and run.summary["world_size"] == 2, result.output
    assert "resumes after step" in result.stdout and run.sha == unbroken.sha
    assert [line["step"] for line in run.steps] == list(range(1, 161))
    assert Store(run.path).best() == unbroken.summary["best"]["step"]
    return result


def test_launch_finishes_from_the_copy(cluster, unbroken):
    result = destroy_mid_run(cluster, "checkpoint.copies=2", unbroken)
    assert "only on" not in result.output
    # The next host has become the copy's.
    ours, theirs = (cluster.path(host, cluster.private / "run") for host in ("server3", "server4"))
    assert Store(ours).manifests() == Store(theirs).manifests()
    assert Run(theirs).sha == unbroken.sha and Run(theirs).lines == Run(ours).lines


def test_launch_finishes_from_the_mirror(cluster, unbroken):
    if reason := s3.why_unavailable():
        pytest.skip(reason)
    with s3.S3Server(cluster) as server:
        mirror, env = f"checkpoint.mirror={server.new_url()}", PACE | server.environment()
        result = destroy_mid_run(cluster, mirror, unbroken, env)
    assert "Restoring step" in result.stdout and s3.SECRET not in result.output


def test_bare_horovodrun_finds_the_copy_wherever_it_is(cluster, unbroken):
    folder = cluster.private / "run"
    settings = [*SETTINGS, "batch.per_step=3", "checkpoint.copies=2", f"run.dir={folder}"]

    def run_until(step, *hosts):
        result = finish(cluster, on_hosts(*settings, f"train.stop_after={step}", hosts=hosts))
        assert result.status == 0, result.output
        return result

    assert f"Also kept in: server3:{folder}" in run_until(10, *cluster.servers).stdout
    assert not cluster.path("server4", folder).exists()
    status = finish(cluster, command("status", f"server3:{folder}", "--json"))
    assert json.loads(status.stdout)["checkpoint"] == 10
    assert "step 10 of the run from server3" in run_until(20, "server4", "server3").stdout
    # server2 returns with its old folder, which must not win.
    assert "resumes after step 20" in run_until(160, "server2", "server4").stdout
    assert Run(cluster.path("server2", folder)).sha == unbroken.sha


def test_one_private_disk_is_said_once_and_a_shared_one_gets_no_copy(cluster, tmp_path):
    short = [*SETTINGS, "train.max_steps=7"]
    private = finish(cluster, on_hosts(*short, f"run.dir={cluster.private}/run", slots=2))
    assert private.stderr.count("only on server2's disk") == 1, private.output
    assert "checkpoint.copies=2" in private.stderr
    assert "only on" not in finish(cluster, on_hosts(*short, f"run.dir={tmp_path}/a")).stderr
    shared = finish(cluster, on_hosts(*short, "checkpoint.copies=2", f"run.dir={tmp_path}/b"))
    assert shared.status == 0 and "only 1 disk" in shared.stderr, shared.output


def test_a_full_disk_under_the_copy_is_said_and_another_runs_folder_is_left_alone(cluster):
    folder = cluster.private / "run"
    train(cluster.path("server3", folder), *SETTINGS, "train.max_steps=1")
    theirs = Run(cluster.path("server3", folder)).summary
    heavy = [*SETTINGS, "model={_target_:mishaps.Heavy,megabytes:4}", "batch.per_step=3"]
    train(cluster.path("server2", folder), *heavy, "train.stop_after=1")
    cluster.mount("server4", cluster.private, size="2m")
    words = on_hosts(*heavy, "checkpoint.copies=2", "train.stop_after=9", f"run.dir={folder}")
    result = finish(cluster, words)
    assert result.status == 0 and "server3 cannot keep a copy" in result.stderr, result.output
    assert f"server4:{folder} cannot be written: No space left" in result.stderr
    assert Run(cluster.path("server3", folder)).summary == theirs


def test_launch_does_not_start_afresh_when_a_host_returns_with_an_empty_disk(cluster):
    folder = cluster.private / "run"
    words = command(*LAUNCH, f"run.dir={folder}", "launch.max_restarts=1")
    with start(cluster, words, env=PACE) as job:
        job.until("step 8  val")
        cluster.destroy("server2")
        job.until("Error: Rank")
        cluster.mend("server2")
        result = job.wait()
    assert result.status == 1 and "would start from step 0" in result.output, result.output
    assert result.output.count("(new)") == 1
