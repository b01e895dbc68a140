"""A sharded job loses one of its three hosts."""

import pytest
from cluster_jobs import start
from harness import Run, command, toy, train
from testbed import Cluster, why_unavailable

pytestmark = pytest.mark.accept

SETTINGS = toy("transformer", "optim=adamw", "optim.fused=false", "optim.clip_norm=0.5")
SETTINGS += ["batch.size=2", "cluster.threads=1"]
WITHIN_HOST = ["train.shard=weights", "train.shard_within=host"]


@pytest.fixture
def cluster():
    if reason := why_unavailable():
        pytest.skip(reason)
    with Cluster() as hosts:
        yield hosts


@pytest.mark.timeout(600)
def test_launch_goes_on_without_a_lost_host(cluster, tmp_path):
    settings = [*SETTINGS, "model._target_=transformer.Wayward", "train.exact=true"]
    settings += ["batch.per_step=6", "train.max_steps=20", "checkpoint.every_steps=2"]
    hosts = ["cluster.hosts=[server2:2,server3:2,server4:2]", "cluster.hang_timeout=8"]
    run, words = Run(tmp_path / "run"), [*hosts, "launch.backoff=1", *settings, *WITHIN_HOST]
    with start(cluster, command("launch", *words, f"run.dir={run.path}")) as job:
        job.until("step 5  val", 280)
        cluster.cut("server3")
        result = job.wait(280)
    assert result.status == 0 and run.summary["world_size"] == 4, result.output
    assert "weights over 2 ranks on each of 3 hosts" in result.output
    assert run.sha == train(tmp_path / "unbroken", *settings).sha
