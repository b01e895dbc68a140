"""Lightning modules on a GPU."""

import pytest
from harness import Run, train
from test_device import SHARING

pytest.importorskip("lightning", reason="this needs the lightning extra")
from test_lightning import chosen

pytestmark = pytest.mark.usefixtures("gpu")


def test_module_follows_the_cpu_with_a_loader_worker_and_has_one_hash_on_two_ranks(tmp_path):
    words = [*chosen("Classifier", 8), "train.max_steps=3", "data.module.split_seed=null"]
    words += ["batch.per_step=2", "train.exact=true"]
    cpu = train(tmp_path / "cpu", *words, "cluster.device=cpu")
    gpu = train(tmp_path / "gpu", *words, "loader.workers=1")
    assert "(GPU 0)" in gpu.result.stdout
    assert gpu.summary["val"] == pytest.approx(cpu.summary["val"], rel=1e-4)
    sweep = ["-m", *words, *SHARING, "loader.workers=0", "train.precision=fp32,bf16,fp16"]
    train(tmp_path, *sweep, "train.shard=optimizer", ranks=2)
    assert Run(tmp_path / "0").sha == gpu.sha
    for half in (Run(tmp_path / "1"), Run(tmp_path / "2")):
        assert half.steps[-1]["loss"] == pytest.approx(gpu.steps[-1]["loss"], rel=0.03)
