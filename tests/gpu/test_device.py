"""The CUDA path: on the stand-in in `make test`, and on a real GPU in `make test-gpu`."""

import sys

import pytest
import torch
from harness import TESTS, Run, execute, hvdtrain, toy, train
from safetensors.torch import load_file
from strangers import waits_in_step

from hvdtrain.distributed.software import has_fsdp2

pytestmark = pytest.mark.usefixtures("gpu")

SHARING = ["cluster.ranks_per_gpu=2", "cluster.gpus=[0]"]
PACKING = toy("sentences", "model._target_=strangers.Packing", "batch.size=10", "train.epochs=1")
PACKING += [f"data.{split}._target_=strangers.Reviews" for split in ("train", "val")]


def test_device_has_the_rules_and_waits_that_the_stand_in_assumes():
    result = execute([sys.executable, TESTS / "gpu/cuda_rules.py"])
    assert result.stdout == "done\n", result.output


def test_step_waits_for_the_device_once(tmp_path):
    settings = toy("pictures", "batch.size=4", "batch.per_rank=3", "train.max_steps=4", *SHARING)
    settings += ["hooks.waits._target_=strangers.Waits", "optim=adamw", "optim.clip_norm=1"]
    settings += ["optim.clip_value=1"]
    settings += ["train.ema_decay=0.9", "train.weight_noise=0.01", "loader.workers=0"]
    train(tmp_path / "a", "-m", *settings, "train.exact=false,true", "train.precision=fp32,bf16")
    train(tmp_path / "b", "-m", *settings, "sync=ring,fp16", "train.precision=fp32,fp16", ranks=2)
    # The fourth step measures the noise scale too, and the first ends with a rehearsed save.
    found = [waits_in_step(run, step) for run in tmp_path.glob("?/?") for step in (2, 3, 4)]
    assert found == [["control.py"]] * 24


def test_two_ranks_share_a_gpu_only_when_asked_and_resume_to_one_ranks_weights(tmp_path):
    settings = toy("pictures", "batch.size=8", "batch.per_step=2", "train.epochs=2", "optim=adam")
    settings += ["train.exact=true", "train.ema_decay=0.9", "hooks.tally._target_=strangers.Tally"]
    refused = hvdtrain(*settings, "cluster.gpus=[0]", f"run.dir={tmp_path}/no", ranks=2)
    refused.refused("2 ranks but 1 GPU", "cluster.ranks_per_gpu=2")
    alone = train(tmp_path / "alone", "-m", *settings, "train.stop_after=null,5").path
    resumed = train(alone / "1", *settings, *SHARING, ranks=2)
    assert "over NCCL" in resumed.result.stdout and "NET/Socket" in resumed.result.stdout
    assert "resumes after step 5" in resumed.result.stdout and resumed.sha == Run(alone / "0").sha
    states = [load_file(Run(alone / n).checkpoints[-1] / "state.safetensors") for n in "01"]
    by_name = [{name.split("#")[0]: value for name, value in each.items()} for each in states]
    torch.testing.assert_close(*by_name, rtol=0, atol=0)


def test_lengths_can_stay_on_the_host_and_the_error_says_how(tmp_path):
    failed = hvdtrain(*PACKING, f"run.dir={tmp_path}/a")
    assert failed.status == 1 and "'batch.keep_on_host=[lengths]'" in failed.stderr, failed.output
    settings = [*PACKING, "batch.keep_on_host=[0.lengths]", "train.precision=bf16,tf32,fp32"]
    train(tmp_path, "-m", *settings)
    kinds = [Run(tmp_path / number).steps[-1] for number in "012"]
    # Under bf16 a GRU stays in fp32, since cuDNN would get fp16 and no loss scale.
    assert [(k["gru_bytes"], k["logit_bytes"], k["tf32"]) for k in kinds] == [
        (4, 2, 0),
        (4, 4, 1),
        (4, 4, 0),
    ]


def test_tensor_left_on_the_cpu_gets_advice(tmp_path):
    result = hvdtrain(*toy("pictures", "model._target_=strangers.Forgetful", f"run.dir={tmp_path}"))
    assert result.status == 1 and "register_buffer" in result.stderr, result.output
    assert "eval.rehearse" not in result.stderr


@pytest.mark.parametrize("ranks", [None, 2])
def test_device_side_assert_names_its_rank_and_examples(tmp_path, ranks):
    settings = toy("pictures", "data.train._target_=strangers.Mislabelled", "batch.size=8")
    result = hvdtrain(*settings, *SHARING, f"run.dir={tmp_path}", ranks=ranks)
    assert result.status == 1 and result.output.count("Error: Rank") == 1, result.output
    report = Run(tmp_path).summary["error"]["report"]
    for phrase in ("device-side assert", "picture-41.png", "CUDA_LAUNCH_BLOCKING=1"):
        assert phrase in report, report


def test_sharded_levels_give_the_unsharded_weights_and_resume_at_another(tmp_path):
    settings = toy("transformer", "model._target_=transformer.Wayward", "optim=adamw", *SHARING)
    settings += ["batch.size=3", "batch.per_step=5", "train.max_steps=3", "optim.clip_norm=0.5"]
    settings += ["train.ema_decay=0.9", "optim.fused=false", "loader.workers=0", "data.val.count=4"]
    levels = ["none", "optimizer", "weights"][: 3 if has_fsdp2() else 2]
    sweep = ["train.exact=true,false", f"train.shard={','.join(levels)}", "train.stop_after=2"]
    train(tmp_path, "-m", *settings, *sweep, ranks=2, timeout=280)
    runs = [Run(tmp_path / str(number)) for number in range(2 * len(levels))]
    exact, (unsharded, *sharded) = runs[: len(levels)], runs[len(levels) :]
    assert len({run.sha for run in exact}) == 1
    for run in sharded:
        assert run.summary["val"] == pytest.approx(unsharded.summary["val"], rel=1e-4)
    settings.append("train.exact=true")
    resumed = train(exact[-2].path, *settings, f"train.shard={levels[-1]}", ranks=2)
    assert resumed.sha == train(exact[-1].path, *settings).sha
