import pytest
import torch
from harness import train
from test_compiling import BLOCKS
from test_device import SHARING

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.timeout(600)]


def test_compiled_blocks_give_the_cpus_plain_result_on_two_ranks(tmp_path, pytestconfig):
    if pytestconfig.getoption("on") != "cuda":
        pytest.skip("the stand-in has no torch.compile")
    settings = [*BLOCKS, "model.recompute=1", "loader.workers=0"]
    plain = train(tmp_path / "plain", *settings, "cluster.device=cpu")
    compiled = train(
        tmp_path / "run", *settings, *SHARING, "train.compile=true", ranks=2, timeout=500
    )
    assert (
        "Compiling: 3 x Block" in compiled.result.stdout and "over NCCL" in compiled.result.stdout
    )
    torch.testing.assert_close(compiled.weights, plain.weights, atol=1e-5, rtol=1e-4)
