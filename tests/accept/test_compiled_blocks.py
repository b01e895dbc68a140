"""Blocks under the real compiler, which takes a minute or more."""

import pytest
import torch
from harness import train
from test_compiling import BLOCKS

pytestmark = [pytest.mark.accept, pytest.mark.timeout(900)]


def test_inductors_blocks_with_checkpointing_give_the_plain_result_on_two_ranks(tmp_path):
    settings, kernels = [*BLOCKS, "model.recompute=1"], tmp_path / "kernels"
    plain = train(tmp_path / "plain", *settings)
    options = {"ranks": 2, "timeout": 800, "env": {"TORCHINDUCTOR_CACHE_DIR": str(kernels)}}
    compiled = train(tmp_path / "run", *settings, "train.compile=true", **options)
    assert list(kernels.rglob("*.so")) and "Compiling: 3 x Block" in compiled.result.stdout
    torch.testing.assert_close(compiled.weights, plain.weights, atol=1e-5, rtol=1e-4)
