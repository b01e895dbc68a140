"""The step's control tensor, its decision, its precision and its clipping."""

import json
import math

import pytest
import torch
from harness import Run, kept_job, toy, traced, train
from toys import LanguageModel, Sentences

from hvdtrain.activity import activity, phase
from hvdtrain.distributed.world import World
from hvdtrain.training.control import PER_MICROBATCH, Control, classify_step
from hvdtrain.training.optim import loss_scale
from hvdtrain.training.optim.loss_scale import LossScale


def test_each_field_of_the_control_comes_back_under_its_name():
    control = Control(2, World(), torch.device("cpu"))
    control.add_to_slot("loss", 1, torch.tensor(0.5))
    control.add_to_slot("count", 0, 2**40 + 1)
    control.add_device("flags", [torch.tensor(False), torch.tensor(True)])
    control.add_device("none", [])
    control.add_host("numbers", [3, True])
    control.send()
    control.add_unreduced("late", [torch.tensor(7.0)])
    expected = {"loss": [0, 0.5], "count": [2**40 + 1, 0], "flags": [0, 1], "none": []}
    expected |= {"numbers": [3, 1], "late": [7]}
    assert control.read() == {name: [0, 0] for name in PER_MICROBATCH} | expected


@pytest.mark.parametrize(
    ("fields", "norm", "can_lower_scale", "skipped", "bad"),
    [
        ({}, 8, False, None, []),
        ({}, 8.1, False, "norm", []),
        ({"count": [0, 0]}, 0, True, "empty", []),
        ({"loss": [1, math.nan]}, math.nan, True, "loss", [1]),
        ({"count": [math.inf, 1]}, 1, True, "loss", [0]),
        ({"non_finite_buffers": [1, 0]}, 1, True, "buffers", [0]),
        ({"overflowed": [0, 1]}, 1, False, "gradient", [1]),
        ({}, math.inf, False, "gradient", []),
        ({}, math.inf, True, "overflow", []),
    ],
)
def test_a_bad_step_is_skipped_with_its_cause_and_microbatches(
    fields, norm, can_lower_scale, skipped, bad
):
    totals = {name: [0, 0] for name in PER_MICROBATCH} | {"loss": [1, 5], "count": [1, 3]}
    decision = classify_step(totals | fields, norm, 2, can_lower_scale)
    assert (decision.skipped, decision.bad_microbatches) == (skipped, bad)
    assert skipped or (decision.loss, decision.count, decision.grad_norm) == (1.5, 4, 2)


def test_a_phase_gives_its_time_to_one_timer_and_stays_after_an_error():
    activity.reset()
    activity.lap = (laps := []).append
    with phase("exchanging", "exchange"):
        with phase("untimed", long_running=True):
            assert (activity.phase, activity.long_running) == ("untimed", True)
        with phase("loading", "data"):
            pass
        assert (activity.phase, activity.long_running) == ("exchanging", False)
    assert laps == ["other", "exchange", "data", "exchange"]
    with pytest.raises(ValueError), phase("outer"), phase("inner"):
        raise ValueError
    assert activity.phase == "inner"
    activity.reset()


def test_the_loss_scale_halves_on_overflow_and_doubles_after_1000_good_steps_within_limits():
    scale = LossScale(enabled=True)
    for skipped in [*[None] * 999, "overflow", *[None] * 999, "loss"]:
        scale.update(skipped)
    assert scale.value == 64
    scale.update(None)
    assert scale.value == 128
    for _ in range(20_000):
        scale.update(None)
    assert scale.value == 2**24
    while scale.can_lower:
        scale.update("overflow")
    assert scale.value == 2**-14 and not LossScale(enabled=False).can_lower


def test_the_loss_scale_grows_on_time_across_a_resume_and_leaves_the_result(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    settings = toy("centre", "train.max_steps=7", "log.every_steps=1")
    train(tmp_path / "half", *settings, "train.precision=fp16", "train.stop_after=5")
    half = train(tmp_path / "half", *settings, "train.precision=fp16")
    assert [line["loss_scale"] for line in half.steps] == [128, 128, 256, 256, 256, 512, 512]
    # This model has no operation that autocast changes, and powers of two do not round.
    assert half.sha == train(tmp_path / "full", *settings).sha


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_and_evaluation_compute_in_the_chosen_precision(tmp_path, precision):
    settings = toy("pictures", "model._target_=toys.Precise", f"train.precision={precision}")
    run = train(tmp_path, *settings, "train.max_steps=1")
    epsilon = {"fp32": 2**-23, "bf16": 2**-7, "fp16": 2**-10}[precision]
    assert run.steps[0]["epsilon"] == run.summary["val"]["epsilon"] == epsilon
    assert run.weights["layers.5.weight"].dtype == torch.float32


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_clip_value_follows_clip_norm_as_in_a_plain_loop(tmp_path, clip_norm):
    settings = ["batch.size=4", "batch.per_step=3", "train.max_steps=3", "log.every_steps=1"]
    settings += ["optim.clip_value=0.004", f"optim.clip_norm={json.dumps(clip_norm)}"]
    settings += ["optim.momentum=0", "optim.weight_decay=0", f"model.trace={tmp_path}/trace"]
    run = train(tmp_path / "run", *toy("sentences", *settings, "data.val=null"), ranks=3)
    model, data = LanguageModel(), Sentences()
    model.sparse.sparse = False
    for line in run.steps:
        batches = [e["ids"] for e in traced(tmp_path / "trace") if e["step"] == line["step"]]
        losses, counts = zip(*(model.loss(data.collate(ids)) for ids in batches), strict=True)
        model.zero_grad()
        (sum(losses) / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm or math.inf)
        assert model.embedding.weight.grad.abs().max() > 0.004
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.004)
        torch.optim.SGD(model.parameters(), line["lr"]).step()
    torch.testing.assert_close(run.weights, dict(model.state_dict()), atol=1e-6, rtol=0)


def test_torchs_optimizer_hooks_see_each_step(tmp_path):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    seen = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: seen.append(type(optimizer))):
        train(tmp_path, *toy("centre", "train.max_steps=2"))
    assert seen == [torch.optim.SGD] * 2


@pytest.mark.parametrize("exact", [False, True])
def test_replicas_on_unlike_hardware_are_repaired_unless_the_run_is_exact(tmp_path, exact):
    settings = toy("pictures", "model._target_=toys.Drifting", "batch.size=4", "cluster.threads=1")
    settings += ["train.max_steps=2", f"train.exact={exact}", f"run.dir={tmp_path}"]
    settings += ["hooks.bias._target_=toys.PrintBias"]
    result = kept_job(3).run(settings, main="toys.main_on_unlike_hardware")
    if exact:
        result.refused("rank 2", "layers.0.bias", status=1)
        return
    assert result.status == 0 and "All ranks now take rank 0's" in result.stderr, result.output
    assert result.stdout.count(str(Run(tmp_path).weights["layers.0.bias"].tolist())) == 3


def test_ranks_whose_plans_differ_are_refused_before_the_first_step(tmp_path):
    settings = toy("pictures", "cluster.threads=1", f"run.dir={tmp_path}/run")
    result = kept_job(3).run(settings, main="toys.main_with_another_shuffle_on_rank_1")
    result.refused("On rank 1", "the order of the examples")
    assert not (tmp_path / "run").exists()
