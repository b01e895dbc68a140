"""Situations from public bug reports against other trainers: the right result, or a message.

Those about files are with their readers' tests, in recipes/.
"""

import pytest
import reported
import torch
import users
from harness import hvdtrain, toy, train

SHORT = toy("rows", "batch.size=4", "batch.per_step=3", "train.max_steps=4", "optim.scaling=none")
SHORT += ["log.tensorboard=false", "batch.shuffle=false"]
CONSTANT = [*SHORT, "schedule.shape=constant", "schedule.warmup=0"]
SCORED = [*SHORT, "model._target_=reported.OddScores", users.VAL, "eval.every_steps=1"]


def model(name, *arguments):
    return [f"model._target_=reported.{name}", *(f"model.{each}" for each in arguments)]


def warnings(run):
    return [line for line in run.result.stderr.splitlines() if "Warning: " in line]


def plainly_trained(task, steps=4):
    data, optimizer = users.Rows(), torch.optim.SGD(task.parameters(), 0.04, momentum=0.9)
    for batch in list(zip(data.x.split(12), data.y.split(12), strict=True))[:steps]:
        optimizer.zero_grad()
        task.loss(batch)[0].backward()
        for parameter in task.parameters():
            if parameter.grad is not None:
                parameter.grad /= 12
        optimizer.step()
    return dict(task.state_dict())


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_backward_pass_inside_loss_counts_as_in_a_plain_loop(tmp_path, zeroes, each_device):
    """Lightning 19810."""
    settings = [*CONSTANT, *model("OwnBackward", f"zeroes={zeroes}"), "train.exact=true"]
    unbroken = train(tmp_path / "unbroken", *settings)
    expected = plainly_trained(reported.OwnBackward(zeroes))
    torch.testing.assert_close(unbroken.weights, expected, atol=1e-5, rtol=0)
    train(tmp_path / "run", *settings, "train.stop_after=2", ranks=3)
    assert train(tmp_path / "run", *settings, ranks=2).sha == unbroken.sha


def test_a_backward_pass_inside_loss_gets_the_loss_scale(tmp_path):
    run = train(tmp_path, *CONSTANT, *model("OwnBackward"), "train.precision=fp16")
    expected = plainly_trained(reported.OwnBackward())
    torch.testing.assert_close(run.weights, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        pytest.param(
            model("MomentumTeacher"),
            ["Each forward pass moves the parameters teacher.weight", "on_step"],
            id="byol-pytorch 28: a teacher that follows once a microbatch",
        ),
        pytest.param(
            ["data.train._target_=reported.MaskingInPlace"],
            ["Example 0 of data.train differs when it is read again", "work on a copy"],
            id="fairseq 1383: a dataset that changes its own data",
        ),
        pytest.param(
            model("FromLightning"),
            ["never calls FromLightning.configure_optimizers", "Use optim"],
            id="another trainer's method",
        ),
        pytest.param(
            model("HalfWeights"),
            ["hidden.weight, hidden.bias are trained in 16 bits", "train.precision=bf16"],
            id="updates that 16-bit weights round away",
        ),
        pytest.param(
            model("GradientHook"),
            ["A hook on head.weight clips", "optim.clip_value"],
            id="Lightning 9694: clipping before the gradient is whole",
        ),
        pytest.param(
            [*SCORED, "eval.metric=neg_loss"],
            ["eval.metric=neg_loss is taken to be best at its minimum", "eval.mode=max"],
            id="transformers 31142: the worst checkpoint is kept as the best",
        ),
        pytest.param(
            [*SCORED, "eval.metric=f1"],
            ["eval.metric (f1) is nan, so this step cannot be the best"],
            id="a metric that is not a number",
        ),
        pytest.param(
            ["hooks.prune._target_=reported.Prune"],
            ["hooks.prune.on_step has renamed or removed head.weight", "prune.identity"],
            id="Lightning 6073: pruning leaves checkpoints that do not load",
        ),
    ],
)
def test_it_gets_one_warning_with_the_remedy(tmp_path, overrides, phrases):
    (warning,) = warnings(train(tmp_path, *SHORT, *overrides))
    assert all(phrase in warning for phrase in phrases), warning


def test_a_teacher_that_a_hook_moves_follows_once_a_step(tmp_path):
    settings = [*CONSTANT, *model("MomentumTeacher", "in_forward=false"), "train.max_steps=1"]
    run = train(tmp_path, *settings, "hooks.follow._target_=reported.Follow", ranks=2)
    expected = users.Net().encoder.weight.lerp(run.weights["encoder.weight"], 0.01)
    assert run.weights["teacher.weight"].equal(expected) and "moves" not in run.result.output


def test_a_hook_that_only_scales_a_gradient_trains_as_in_a_plain_loop(tmp_path):
    run = train(tmp_path, *CONSTANT, *model("GradientHook", "clips=false"))
    torch.testing.assert_close(run.weights, plainly_trained(reported.GradientHook(clips=False)))
    assert not warnings(run)


def test_an_error_rate_named_after_a_score_is_best_when_low(tmp_path):
    run = train(tmp_path, *SCORED, "eval.metric=precision_err")
    scores = [line["val"]["precision_err"] for line in run.lines if "val" in line]
    assert run.summary["best"]["precision_err"] == min(scores) < max(scores)


def test_labels_that_each_process_numbers_anew_are_refused(tmp_path, monkeypatch):
    """transformers 5704."""
    settings = [*SHORT, "data.train._target_=reported.NumberedFromASet"]
    result = hvdtrain(*settings, f"run.dir={tmp_path}/two", ranks=2)
    result.refused("Example 0 of data.train has different labels or tokens on rank 1", "sort them")
    train(tmp_path / "run", *settings, "train.stop_after=1")
    monkeypatch.setenv("ORDER", "1")
    result = hvdtrain(*settings, f"run.dir={tmp_path}/run")
    result.refused("different labels or tokens than when the run", "run.allow_changes=[data.train]")
    assert train(tmp_path / "run", *settings, "run.allow_changes=[data.train]").summary["step"] == 4


def test_a_tensor_that_only_the_optimizer_knows_is_refused(tmp_path):
    """Lightning 2941."""
    result = hvdtrain(*SHORT, *model("LooseTemperature"), f"run.dir={tmp_path}")
    result.refused("a tensor of the shape [3] that is not among the task's parameters")


def test_a_layer_that_sets_itself_from_its_first_batch_gets_the_runs_first(tmp_path):
    settings = [*CONSTANT, *model("ActNorm"), "batch.size=12", "batch.per_step=1"]
    run = train(tmp_path / "run", *settings)
    torch.testing.assert_close(run.weights, plainly_trained(reported.ActNorm()))
    result = hvdtrain(*settings, "batch.per_step=2", f"run.dir={tmp_path}/two", ranks=2)
    result.refused("changes the parameters shift, and differently on rank 1")


def test_batchnorm_on_a_single_example_is_told_the_remedy(tmp_path):
    result = hvdtrain(*SHORT, *model("Normalized"), "batch.split=4", f"run.dir={tmp_path}")
    assert result.status == 1 and "BatchNorm needs two examples" in result.stderr
