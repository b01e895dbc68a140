"""train.shard on three hosts."""

import json

import pytest
from cluster_jobs import finish, on_hosts
from harness import Run, toy

SETTINGS = toy("transformer", "optim=adamw", "optim.fused=false", "optim.clip_norm=0.5")
SETTINGS += ["batch.size=2", "cluster.threads=1"]
WITHIN_HOST = ["train.shard=weights", "train.shard_within=host"]


@pytest.mark.parametrize(("sharding", "slots"), [(WITHIN_HOST, 2), (["train.shard=optimizer"], 1)])
def test_links_carry_what_a_ring_of_hosts_would(cluster, tmp_path, sharding, slots):
    """With two microbatches a rank, gathering weights over the links would take four times that."""
    settings = [*SETTINGS, "model.width=256", "model.hidden=2048", "batch.per_rank=2"]
    settings += [f"hooks.link={{_target_:toys.LinkCounter,file:{tmp_path}/sent}}", "data.val=null"]
    settings += ["train.max_steps=5", "checkpoint.every_steps=9", f"run.dir={tmp_path}/run"]
    result = finish(cluster, on_hosts(*settings, *sharding, slots=slots), 280)
    assert result.status == 0, result.output
    size = sum(t.nbytes for name, t in Run(tmp_path / "run").weights.items() if "head" not in name)
    sent = [json.loads((tmp_path / f"sent.{n * slots}").read_text()) for n in range(3)]
    sizes = [(host[-1] - host[0]) / 4 / size for host in sent]
    print(f"model sizes a step: {sizes}")
    assert sizes == pytest.approx([4 / 3] * 3, rel=0.03)
