"""`embed` and `joint_loss`: one loss over all of a step's examples."""

import json

import numpy as np
import phased
import pytest
import torch
from harness import Run, hvdtrain, toy, train
from hypothesis import given
from hypothesis import strategies as st
from test_phases import assert_weights, plain_update

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import EpochPlan, Position

JOINT = toy("points", "model._target_=phased.Twins", "batch.size=4", "batch.per_step=6")
JOINT += ["batch.shuffle=false", "optim.scaling=none", "log.every_steps=1", "optim.lr=0.1"]
JOINT += ["schedule.shape=constant", "optim.fused=false", "log.tensorboard=false"]
JOINT += ["train.max_steps=4"]
RANDOM = [*JOINT, "model.dropout=0.2", "model.norm=true", "batch.shuffle=true", "train.exact=true"]
# Its last steps have fewer microbatches than there are ranks.
RANDOM += ["data.train.count=54", "batch.per_step=3", "train.max_steps=7", "optim=adam"]
FOUR = pytest.param(4, "batch.split=1", marks=pytest.mark.launches)


def whole_loss(task):
    return lambda batch: task.joint_loss(task.embed(batch))


def batch_of(step, without=()):
    return phased.Points()[[n for n in range(24 * step - 24, 24 * step) if n not in without]]


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (None, "batch.split=1"),
        (2, "train.bucket_mb=0.0001"),
        (2, "batch.split=3"),
        (3, "train.shard=optimizer"),
        FOUR,
    ],
)
def test_six_microbatches_have_the_loss_and_gradient_of_one_plain_batch(tmp_path, ranks, more):
    settings = [*JOINT, more, "checkpoint.every_steps=1", "checkpoint.keep_last=4"]
    run, task = train(tmp_path, *settings, ranks=ranks), phased.Twins()
    optimizer = torch.optim.SGD(task.parameters(), 0.1, momentum=0.9)
    for step, line in enumerate(run.steps, 1):
        batch = batch_of(step)
        order = (batch["id"] * torch.arange(24) * (batch["id"] % 2)).sum().item()
        size = task.embed(batch_of(step))["views"][0].abs().sum().item() / 24
        loss = plain_update(optimizer, whole_loss(task), batch)
        norm = torch.nn.utils.clip_grad_norm_(task.parameters(), 1e9).item()
        expected = {"loss": loss, "grad_norm": norm, "order": order, "size": size}
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        if step == 1:  # the momentum is then the gradient itself
            saved = phased.load_momentum(run.checkpoints[0])
            gradients = {name: parameter.grad for name, parameter in task.named_parameters()}
            torch.testing.assert_close(saved, gradients, rtol=1e-5, atol=1e-6)
        optimizer.step()
    assert_weights(run, task)
    assert task.steps == 4 and task.log_scale != 1
    total, _ = whole_loss(task.eval())(phased.Points(21)[:])
    assert run.summary["val"]["loss"] == pytest.approx(total.item() / 21, rel=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_hash_with_dropout_on_any_ranks_and_across_resumes_and_sharding(tmp_path, precision):
    settings = [*RANDOM, f"train.precision={precision}", "eval.joint_examples=8"]
    runs = [train(tmp_path / str(ranks), *settings, ranks=ranks) for ranks in (None, 2, 3)]
    train(tmp_path / "resumed", *settings, "train.stop_after=3", "train.shard=optimizer", ranks=3)
    runs.append(train(tmp_path / "resumed", *settings, ranks=2))
    assert len({run.sha for run in runs}) == 1 and not runs[0].summary["skipped_steps"]
    assert all(run.summary["val"] == runs[0].summary["val"] for run in runs)
    assert json.loads(hvdtrain("eval", tmp_path / "resumed").stdout) == runs[0].summary["val"]


@pytest.mark.launches
def test_six_microbatches_with_dropout_have_one_hash_on_one_to_four_ranks(tmp_path):
    settings = [*RANDOM, "batch.per_step=6"]
    assert len({train(tmp_path / str(n), *settings, ranks=n).sha for n in (None, 2, 3, 4)}) == 1


def test_replay_has_the_dropout_and_buffers_of_the_first_pass(tmp_path):
    """Three ranks keep their graphs, where one rank runs most again. Pieces always run again."""
    settings = [*RANDOM, "train.exact=false", "train.max_steps=3", "optim=sgd"]
    kept, replayed = train(tmp_path / "a", *settings, ranks=3), train(tmp_path / "b", *settings)
    torch.testing.assert_close(kept.weights, replayed.weights, rtol=1e-5, atol=1e-6)
    split = [*RANDOM, "batch.split=2", "batch.size=6"]
    assert train(tmp_path / "c", *split, ranks=3).sha == train(tmp_path / "d", *split).sha


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_has_the_gradient_of_fp32(tmp_path, precision):
    half = train(tmp_path / "half", *JOINT, f"train.precision={precision}", ranks=2)
    full = train(tmp_path / "full", *JOINT)
    assert half.steps[0]["grad_norm"] == pytest.approx(full.steps[0]["grad_norm"], rel=0.03)


def test_unreadable_examples_are_no_negatives_even_if_a_rank_has_no_other(tmp_path):
    broken = [0, 1, 2, 3, 9]
    settings = [f"data.train.broken={broken}", "loader.max_unreadable=5", "batch.per_step=3"]
    line = train(tmp_path, *JOINT, *settings, ranks=3).steps[0]
    total, count = whole_loss(phased.Twins())(batch_of(1, without=[*broken, *range(12, 24)]))
    assert line["loss"] == pytest.approx(total.item() / count, rel=1e-5) and line["examples"] == 7


def test_bad_row_skips_the_step_and_leaves_the_buffers(tmp_path):
    run = train(tmp_path, *JOINT, "data.train.poisoned=[30]", ranks=2)
    assert [line.get("skipped") for line in run.steps] == [None, "loss", None, None]
    assert run.weights["steps"] == 3 and run.weights["centre"].isfinite().all()


def test_joint_loss_may_be_one_phase_of_several(tmp_path):
    settings = [*JOINT, "model._target_=phased.Probed", "phases.pairs.params=[net,mix,log_scale]"]
    settings += ["phases.probe={loss:probe_loss,params:[probe]}"]
    run, task = train(tmp_path, *settings, ranks=3), phased.Probed()
    rest = [parameter for name, parameter in task.named_parameters() if "probe" not in name]
    pairs, probe = (torch.optim.SGD(each, 0.1, 0.9) for each in (rest, task.probe.parameters()))
    for step in range(1, 5):
        plain_update(pairs, whole_loss(task), batch_of(step)), pairs.step()
        plain_update(probe, task.probe_loss, batch_of(step)), probe.step()
    assert_weights(run, task)
    assert {"loss", "pairs/loss", "pairs/right", "probe/loss"} <= run.summary["val"].keys()


@pytest.mark.parametrize("most", [4, 21])
@pytest.mark.slow
def test_queue_clamp_and_rows_with_no_graph_give_one_result_though_a_rank_is_idle(tmp_path, most):
    settings = [*JOINT, "model._target_=phased.Queued", "train.exact=true", "batch.per_step=3"]
    settings += ["data.train.count=40", "train.max_steps=8", f"eval.joint_examples={most}"]
    one, three = train(tmp_path / "a", *settings), train(tmp_path / "b", *settings, ranks=3)
    assert one.sha == three.sha and one.summary["val"] == three.summary["val"]
    assert [line["examples"] for line in one.steps[:4]] == [12, 12, 8, 8]
    assert three.summary["val"]["rows"] == 21


def test_scores_follow_neither_the_ranks_nor_the_batch(tmp_path):
    run = train(tmp_path, *JOINT, "data.val._target_=phased.Lengths", "eval.joint_examples=8")
    for more, ranks in (("batch.size=3", 2), ("batch.split=2", 3)):
        scores = json.loads(hvdtrain("eval", tmp_path, more, ranks=ranks).stdout)
        assert scores == pytest.approx(run.summary["val"], rel=1e-5)
    together = json.loads(hvdtrain("eval", tmp_path, "eval.joint_examples=21").stdout)
    assert together["loss"] > scores["loss"] + 0.5 and together["examples"] == 21


@given(st.integers(1, 6), st.booleans(), st.integers(0, 99))
def test_steps_without_by_length_are_random_samples_of_the_whole_epoch(per_step, by_tokens, seed):
    sizes = np.arange(1, 401, dtype=np.float32)[:, None]
    limit = {"max_tokens": 3200} if by_tokens else {"size": 8}
    plan = EpochPlan(400, sizes, BatchConfig(by_length=False, **limit), seed, epochs=1)
    steps = list(plan.steps(Position(per_step)))
    drawn = [[n for each in step.microbatches for n in each.examples] for step in steps]
    assert sorted(n for examples in drawn for n in examples) == list(range(400))
    assert np.mean([np.std(examples) for examples in drawn]) > 0.8 * sizes.std()
    for step in steps:
        costs = [len(each.examples) * (max(each.examples) + 1) for each in step.microbatches]
        assert costs == sorted(costs, reverse=True) and max(costs) <= 3200


def test_joint_loss_turns_grouping_by_length_off():
    settings = [*JOINT, "data.train._target_=phased.Lengths", "batch.shuffle=true", "--json"]
    default, grouped = (
        json.loads(hvdtrain("plan", *settings, *more).stdout)["padding"]
        for more in ([], ["batch.by_length=true"])
    )
    assert default > 0.25 and grouped < 0.1


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("model.fault=stacked", "tensor of the shape [8, 5] as 'views' for 4 examples"),
        ("model.fault=ragged", "Pool over what varies in length"),
        ("model.fault=backward", "Twins.embed leaves gradients in net.0.weight"),
        ("model.fault='own generator'", "when it runs again with the same seed"),
        ("model._target_=phased.Queued model.keeps=true", "uses something that embed leaves"),
        ("train.shard=weights", "does not work with joint_loss. Set train.shard=optimizer"),
        ("sync=local", "joint_loss does not work with sync=local"),
        (
            "model._target_=phased.Gan phases.a.loss=joint_loss",
            "joint_loss, but phased.Gan has no",
        ),
        (
            "model._target_=phased.made_by_a_function data.train._target_=phased.Lengths",
            "Set batch.by_length=false",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(tmp_path, words, phrase):
    words = [words] if "'" in words else words.split()
    hvdtrain(*JOINT, *words, "data.val=null", f"run.dir={tmp_path}").refused(phrase)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("model.dropout=0.2", "No findings"),
        ("model.fault=mean", "Twins.joint_loss seems to return a mean"),
        ("model.fault=neighbours", "An example's embedding depends on its neighbours"),
        ("model._target_=phased.Both", "remove loss, or set phases.main.loss=joint_loss"),
        ("model._target_=phased.Released", "No findings"),
    ],
)
def test_check_knows_joint_losses(words, phrase):
    result = hvdtrain("check", *JOINT, words)
    assert phrase in result.stdout, result.output
    assert result.status == (0 if phrase == "No findings" else 2)


def test_error_in_embed_on_one_rank_ends_one_run_of_a_sweep(tmp_path):
    result = hvdtrain("-m", *JOINT, "model.fault=raises,null", f"run.dir={tmp_path}", ranks=2)
    assert "The task on rank 1" in result.stderr and "the toy broke" in result.stderr
    assert Run(tmp_path / "1").summary["status"] == "finished"
