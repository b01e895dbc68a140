"""train.compile, with a backend that is quick. test_sync.py has the real one."""

import pytest
import test_joint_loss
import test_phases
import torch
from blockwise import COMPILED, seen
from harness import PLAIN_TORCH, Run, toy, train
from transformer import Text, Transformer

from hvdtrain.config.schema import TrainConfig
from hvdtrain.recipes.image import ResNet
from hvdtrain.training.compiling import Compiler

pytestmark = pytest.mark.slow

STEADY = ["train.max_steps=3", "schedule.shape=constant", "optim.scaling=none", "optim.lr=0.1"]
BLOCKS = toy("transformer", "model.dropout=0", "batch.size=5", "batch.per_step=2", *STEADY)
BLOCKS += ["batch.shuffle=false", "optim=sgd", "optim.momentum=0", "train.bucket_mb=0.01"]
SHRINKING = toy("points", "model._target_=blockwise.Shrinking", "batch.size=8", *STEADY)
SHRINKING += ["data.train._target_=phased.Points", "data.val=null", "optim.lr=0.01"]
CASES = {
    "a hook": [*BLOCKS, "model._target_=blockwise.Hooked"],
    "checkpointing": SHRINKING,
    "reentrant checkpointing": [*SHRINKING, "model.reentrant=true"],
    "phases": [*test_phases.GAN, "model._target_=blockwise.Gan", *STEADY],
    "a joint loss": [*test_joint_loss.JOINT, "model._target_=blockwise.Twins"],
}


@pytest.mark.launches
def test_buckets_leave_during_backward_and_the_result_is_a_plain_loops_across_a_resume(tmp_path):
    start = train(tmp_path / "plain", *BLOCKS, "optim.lr=0").weights
    (model := Transformer(dropout=0)).load_state_dict(start)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in Text().rows.split(10)[:3]:
        loss, count = model.loss(rows)
        (loss / count).backward()
        optimizer.step(), optimizer.zero_grad()

    sweep = ["-m", *BLOCKS, *COMPILED, "train.shard=none,optimizer", "train.stop_after=2"]
    train(tmp_path, *sweep, ranks=2, env=PLAIN_TORCH)
    for run in (Run(tmp_path / "0"), Run(tmp_path / "1")):
        events = seen(run)["step 2"]
        assert seen(run)["graphs"] == 1 and events.count("backward") == 3
        _, *between, _ = " ".join(events).split("backward")
        assert all("send" in each for each in between), events
        resumed = train(run.path, *BLOCKS, *COMPILED)
        assert "Compiling: 3 x Block" in resumed.result.stdout
        assert resumed.summary["val"] and seen(resumed)["afterwards"] == []
        torch.testing.assert_close(resumed.weights, model.state_dict())


@pytest.mark.parametrize("case", CASES)
def test_compiled_blocks_give_the_plain_result(tmp_path, case):
    plain = train(tmp_path / "plain", *CASES[case])
    compiled = train(tmp_path / "compiled", *CASES[case], *COMPILED)
    assert seen(compiled)["step 2"].count("backward") >= 3
    assert "Compiling: the whole" not in compiled.result.stdout
    torch.testing.assert_close(compiled.weights, plain.weights)


@pytest.mark.parametrize("task", ["Gan", "InlineGan"])
def test_code_that_is_kept_from_the_compiler_gets_plain_blocks(tmp_path, task):
    settings = [*CASES["phases"], f"model._target_=penalized.{task}"]
    plain, compiled = train(tmp_path / "a", *settings), train(tmp_path / "b", *settings, *COMPILED)
    assert "backward" in seen(compiled)["step 2"]
    torch.testing.assert_close(compiled.weights, plain.weights)


def test_each_stage_of_a_resnet_keeps_its_own_sizes(monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, inputs):
        graphs.append(inputs)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **how: compile_with(f, backend=backend, **how))
    model = ResNet(3, depth=14, width=2)
    with Compiler(model, TrainConfig(compile=True)).blocks_compiled():
        model(torch.randn(2, 3, 16, 16))
    # The first stage's blocks are alike, and each later one begins with a stride.
    assert len(graphs) == 5 and all(torch.is_tensor(x) for inputs in graphs for x in inputs)
