"""The selftest passes on a sound product, and names the promise that a planted fault breaks."""

import json
import math

import pytest
from harness import hvdtrain, planted

from hvdtrain.cli import main
from hvdtrain.cli.arguments import load_config
from hvdtrain.config.checks import to_config
from hvdtrain.config.sources import Sources
from hvdtrain.data.opening import open_source
from hvdtrain.distributed.world import World
from hvdtrain.selftest import workloads
from hvdtrain.selftest.agreement import disagreement
from hvdtrain.selftest.jobs import JobRunner

FAULTS = {
    "dropout seeded by the rank": (
        2,
        "ranks",
        "training/objective.py",
        "loaded.microbatch.place(piece)",
        "loaded.microbatch.epoch, self._world.rank",
    ),
    "a shard forgets a step's earlier gradients": (
        2,
        "sharding",
        "training/parallel/sharded/unit.py",
        "self.sums.add_(part)",
        "part.clone()",
    ),
    "a dead rank is not reported": (
        3,
        "kill",
        "distributed/watchdog/watchers.py",
        "self._end(logic.died(rank, self._hosts, _fresh(self._heartbeats[rank])))",
        "self._exit(1)",
    ),
    "a resume drops the optimizer's state": (
        4,
        "resume",
        "training/optim/optimizer_state.py",
        "self._optimizer.load_state_dict(packed)",
        "pass",
    ),
}


def test_one_gpu_is_shared_by_two_ranks_and_the_checks_pass(tmp_path, standin_gpus):
    standin_gpus(1)
    only = "kernel,images,allreduce"
    result = hvdtrain("selftest", "--json", "--only", only, cwd=tmp_path)
    report = json.loads(result.stdout)
    assert result.status == 0 and report["ok"], result.output
    assert [check["check"] for check in report["checks"]] == only.split(",")
    assert "device-side assert" in report["checks"][0]["detail"]
    assert 0 < report["checks"][1]["figures"]["bf16"] < 0.02
    assert (
        report["hardware"]["gpus"] == ["Stand-in"] and "2 ranks" in report["hardware"]["ranks"][0]
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.launches
def test_planted_fault_fails_its_promise_and_the_rest_go_on(tmp_path, fault):
    promise, check, *change = FAULTS[fault]
    env = planted(tmp_path / "product", *change)
    result = hvdtrain("selftest", "--only", f"{check},allreduce", cwd=tmp_path, env=env)
    assert result.status == 1 and f"Promise {promise} is broken" in result.stdout, result.output
    assert "1 check passed, 1 failed" in result.stdout and "$ " in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "singal"], "Did you mean signal?"),
        (["experiment=gnmt"], "Leave out experiment=gnmt"),
        (["cluster=slurm"], "salloc --nodes=3 --ntasks-per-node=8 --gpus-per-node=8"),
    ],
)
def test_wrong_use_is_refused_before_any_job(capsys, arguments, message):
    assert main(["selftest", *arguments]) == 2 and message in capsys.readouterr().err


def test_jobs_get_the_clusters_settings_without_its_file():
    settings = {"hosts": ["a.lab:2", "b:1"], "gpus": {"a.lab": [2, 3]}, "interface": "ib0"}
    settings |= {"env": {"NCCL_IB_HCA": "^mlx5_1:1,mlx5_2", "CUDA_VISIBLE_DEVICES": "0,1"}}
    runner = JobRunner(to_config({"cluster": settings}).cluster)
    cluster = load_config(Sources(), runner._cluster_overrides(None)).cluster
    assert (runner.ranks, cluster.gpus, cluster.ranks_per_gpu) == (3, {"a": [2, 3]}, 1)
    assert cluster.variables() == runner.cluster.variables()


@pytest.mark.parametrize("name", workloads.FULL_SIZE)
def test_full_size_microbatches_have_the_shape_that_is_reported(name):
    workload = workloads.full_size(name, ranks=2, on_gpu=True, steps=13)
    config = load_config(Sources(), workload.overrides)
    source = open_source(World(), config.data["train"], "data.train", 0, {})
    epoch = source.plan(config.batch, 0).epoch(0)
    assert len(epoch) >= 26 and len(epoch[0].examples) == int(workload.shape.split()[0])
    if source.sizes is not None:
        assert source.sizes.max() == pytest.approx(int(workload.shape.split()[2]))


def test_disagreement_names_the_worst_value_and_never_passes_a_nan():
    def run(loss, norm):
        return {"val": {"loss": 2.0}, "steps": [{"loss": loss, "grad_norm": norm}]}

    assert disagreement(run(1.0, 4.0), run(1.0, 4.0))[0] == 0
    apart, where = disagreement(run(1.01, 6.0), run(1.0, 4.0))
    assert apart == pytest.approx(0.1) and where == "step 1's gradient norm is 6, and on the CPU 4"
    assert disagreement(run(1.0, None), run(1.0, 4.0))[0] == math.inf
