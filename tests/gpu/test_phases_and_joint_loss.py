"""Steps that pass over their microbatches more than once."""

import pytest
import test_joint_loss
import test_phases
import torch
from harness import Run, train
from strangers import waits_in_step
from test_device import SHARING

pytestmark = pytest.mark.usefixtures("gpu")

WAITS = ["hooks.waits._target_=strangers.Waits", "log.every_steps=100", "loader.workers=0"]
CASES = {
    "phases": (test_phases.UNLIKE, test_phases.RANDOM, 2),
    "joint": (test_joint_loss.JOINT, test_joint_loss.RANDOM, 1),
}


@pytest.mark.parametrize("case", CASES)
def test_they_follow_the_cpu_wait_once_a_phase_and_have_one_hash_on_two_ranks(tmp_path, case):
    plain, with_dropout, phases = CASES[case]
    cpu = train(tmp_path / "cpu", *plain, "cluster.device=cpu", "loader.workers=0")

    gpu = train(tmp_path / "gpu", *plain, "loader.workers=1")
    torch.testing.assert_close(gpu.weights, cpu.weights, rtol=1e-4, atol=1e-5)
    assert gpu.summary["val"] == pytest.approx(cpu.summary["val"], rel=1e-3, abs=1e-5)

    settings = ["-m", *with_dropout, *WAITS, "train.precision=fp32,bf16,fp16"]
    train(tmp_path / "one", *settings)
    train(tmp_path / "two", *settings, *SHARING, "train.shard=optimizer", ranks=2)
    for number in "012":
        one, two = (Run(tmp_path / name / number) for name in ("one", "two"))
        assert one.sha == two.sha and one.summary["val"] == two.summary["val"]
        assert waits_in_step(one.path, 4) == waits_in_step(two.path, 4) == ["control.py"] * phases
