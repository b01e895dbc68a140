import pytest
import torch
from harness import train
from strangers import waits_in_step
from test_device import SHARING
from test_powersgd import TRANSFORMER

pytestmark = pytest.mark.usefixtures("gpu")


def test_it_follows_the_cpu_across_a_resume_and_waits_once_a_step(tmp_path):
    settings = [*TRANSFORMER, "model.dropout=0", "loader.workers=0", "train.bucket_mb=0.004"]
    settings += ["sync.warmup_steps=1", "data.val=null", "log.every_steps=100"]
    cpu = train(tmp_path / "cpu", *settings, "cluster.device=cpu")
    settings += ["hooks.waits._target_=strangers.Waits"]
    paused = train(tmp_path / "gpu", *settings, *SHARING, "train.stop_after=5", ranks=2)
    assert waits_in_step(paused.path, 3) == ["control.py"]
    gpu = train(tmp_path / "gpu", *settings)
    torch.testing.assert_close(gpu.weights, cpu.weights, rtol=1e-4, atol=1e-5)
