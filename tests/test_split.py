"""batch.split: microbatches in pieces, with the plan and the learning rate as they were."""

import pytest
import torch
import users
from harness import Run, hvdtrain, launch, toy, train
from hypothesis import given, strategies

from hvdtrain.data.reading import in_pieces

FIVE = toy("rows", "batch.size=12", "batch.per_step=3", "train.max_steps=5", "log.every_steps=1")
FIVE += ["log.tensorboard=false", "optim.reference_batch=12", "data.train.count=72"]
SMALL = [*FIVE, "model._target_=users.Small", users.VAL]


def assert_same_training(run, whole):
    torch.testing.assert_close(run.weights, whole.weights, atol=1e-5, rtol=0)
    for key in ("lr", "examples", "loss", "grad_norm"):
        expected = [line[key] for line in whole.steps]
        assert [line[key] for line in run.steps] == pytest.approx(expected, rel=1e-5)


@given(strategies.integers(0, 50), strategies.integers(1, 60))
def test_pieces_hold_every_example_in_order_and_are_even(count, split):
    pieces = in_pieces(list(range(count)), split)
    assert [index for piece in pieces for index in piece] == list(range(count))
    assert len(pieces) == min(count, split) and all(
        len(p) - count // split in (0, 1) for p in pieces
    )


@pytest.mark.parametrize(("ranks", "sync"), [(None, "ring"), (2, "ring"), (3, "local")])
def test_pieces_train_and_evaluate_as_whole_microbatches_do(tmp_path, ranks, sync):
    whole = train(tmp_path / "whole", *SMALL, f"sync={sync}", ranks=ranks)
    run = train(
        tmp_path / "run", *SMALL, f"sync={sync}", "batch.split=5", "model.most=3", ranks=ranks
    )
    assert_same_training(run, whole)
    assert run.steps[0]["piece"] == 12 / 5
    assert run.summary["val"]["loss"] == pytest.approx(whole.summary["val"]["loss"], rel=1e-5)


def test_pieces_match_a_plain_loop(tmp_path):
    settings = [*FIVE, "data.train.count=48", "batch.shuffle=false", "batch.per_step=1"]
    run, model = train(tmp_path, *settings, "batch.split=4", "schedule.shape=constant"), users.Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.04, momentum=0.9)
    for closure in users.plain_steps(model, 5):
        optimizer.step(closure)
    torch.testing.assert_close(run.weights, dict(model.state_dict()), atol=1e-6, rtol=0)


def test_an_exact_run_in_pieces_has_one_result_on_any_ranks(tmp_path, each_device):
    settings = toy(
        "pictures", "train.exact=true", "batch.size=8", "batch.per_step=3", "train.epochs=1"
    )
    settings += ["batch.split=3", "optim.clip_norm=1"]
    unbroken = train(tmp_path / "unbroken", *settings)
    train(tmp_path / "run", *settings, "train.stop_after=2", ranks=3)
    assert train(tmp_path / "run", *settings, ranks=2).sha == unbroken.sha
    assert "BatchNorm takes its statistics over one piece" in unbroken.result.stderr


def test_auto_is_checkpointed_and_an_exact_run_is_told_of_a_change(tmp_path):
    settings = [*SMALL, "train.exact=true", "batch.split=auto", "run.allow_changes=[model]"]
    assert train(tmp_path, *settings, "model.most=4", "train.stop_after=1").summary["split"] == 4
    (tmp_path / "summary.json").unlink()
    assert train(tmp_path, *settings, "train.stop_after=2", ranks=2).steps[-1]["piece"] == 3
    hvdtrain(*settings, "batch.split=2", f"run.dir={tmp_path}").refused("batch.split: 4 -> 2")
    assert "goes from 4 to 8" in train(tmp_path, *settings, "model.most=2").result.stderr


def test_auto_says_when_no_split_helps(tmp_path):
    result = hvdtrain(*SMALL, "batch.split=auto", "model.most=0", f"run.dir={tmp_path}")
    result.refused("Even one example at a time")


HUNGRY = [*FIVE, "model._target_=users.Hungry", "cluster.threads=1"]


@pytest.mark.launches
def test_auto_trains_within_a_memory_limit_that_a_whole_microbatch_exceeds(tmp_path):
    limited = [*HUNGRY, "model.spare_mb=900"]
    failed = launch(*limited, f"run.dir={tmp_path}/failed")
    assert failed.status == 1 and "Memory ran out. Set batch.split=auto" in failed.stderr
    run = train(tmp_path / "run", *limited, "batch.split=auto", ranks=2, launcher="mpi")
    assert run.summary["split"] == 2
    assert_same_training(run, train(tmp_path / "whole", *HUNGRY))


@pytest.mark.launches
def test_launch_restarts_with_a_larger_split_when_a_later_step_runs_out(tmp_path):
    settings = [*HUNGRY, "model.spare_mb=900", "model.grows_at=4", "batch.split=auto"]
    settings += ["cluster.hosts=[localhost:2]", "launch.backoff=0", "checkpoint.every_steps=2"]
    result = launch("launch", *settings, f"run.dir={tmp_path}/run")
    assert result.status == 0 and result.output.count("Memory ran out") == 1, result.output
    assert Run(tmp_path / "run").summary["split"] == 4
    assert_same_training(Run(tmp_path / "run"), train(tmp_path / "whole", *HUNGRY))


@pytest.mark.parametrize("kind", ["average", "ring"])
def test_running_averages_and_counters_move_once_a_step(tmp_path, kind):
    settings = [*FIVE, "model._target_=users.Keeping", f"model.kind={kind}"]
    whole, run = (train(tmp_path / n, *settings, f"batch.split={n}") for n in "15")
    if kind == "average":
        assert_same_training(run, whole)
    else:
        assert run.weights["end"] == 5 * 3 and "and batch.split=1" in run.result.stderr
