"""The cluster is not a hyperparameter."""

import json

import pytest
import torch
from harness import Run, hvdtrain, toy, traced, train
from toys import LanguageModel, Sentences

SIX = toy("pictures", "batch.size=4", "batch.per_step=6", "optim.lr=0.01", "log.every_steps=1")
EXACT = [*SIX, "train.exact=true", "train.epochs=4", "train.bucket_mb=0.0001"]


@pytest.fixture(scope="module")
def exact_alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), *EXACT)


def training_figures(run):
    keys = ("step", "epoch", "loss", "lr", "grad_norm", "examples")
    return [[line[key] for key in keys] for line in run.steps]


@pytest.mark.parametrize(
    ("ranks", "launcher", "workers"),
    [(1, "mpi", 2), (2, "mpirun", 1), (3, "gloo", 0), (4, "mpi", 0)],
)
@pytest.mark.launches
def test_exact_run_is_bit_identical_on_any_cluster(exact_alone, tmp_path, ranks, launcher, workers):
    run = train(tmp_path, *EXACT, f"loader.workers={workers}", ranks=ranks, launcher=launcher)
    assert run.summary["world_size"] == ranks
    assert run.sha == exact_alone.sha
    assert training_figures(run) == training_figures(exact_alone)
    assert run.summary["val"] == exact_alone.summary["val"]
    assert ("75% busy" in run.result.output) == (ranks == 4)


def test_exact_run_is_bit_identical_on_three_ranks(exact_alone, tmp_path):
    run = train(tmp_path, *EXACT, ranks=3)
    assert run.sha == exact_alone.sha and training_figures(run) == training_figures(exact_alone)


def test_resume_on_fewer_ranks_matches_unbroken_run(exact_alone, tmp_path):
    paused = train(tmp_path, *EXACT, "train.stop_after=6", ranks=3)
    assert (paused.summary["status"], paused.summary["step"]) == ("paused", 6)
    assert paused.sha != exact_alone.sha
    resumed = train(tmp_path, *EXACT, ranks=2)
    assert resumed.summary["status"] == "finished"
    assert resumed.sha == exact_alone.sha
    assert training_figures(resumed) == training_figures(exact_alone)


def test_float_sums_agree_after_a_step_and_resume_bit_identically(tmp_path):
    adam = [*SIX, "optim=adamw", "train.epochs=3"]
    alone = train(tmp_path / "alone", *SIX, "train.max_steps=1").weights
    three = train(tmp_path / "three", *SIX, "train.max_steps=1", ranks=3).weights
    torch.testing.assert_close(three, alone, atol=1e-5, rtol=0)
    train(tmp_path / "s", "-m", *adam, "train.stop_after=null,5", ranks=3)
    assert Run(tmp_path / "s/1").summary["status"] == "paused"
    assert train(tmp_path / "s/1", *adam, ranks=3).sha == Run(tmp_path / "s/0").sha


@pytest.mark.launches
def test_default_run_grows_mid_epoch_with_every_example_once(tmp_path):
    settings = toy("pictures", "batch.size=5", "train.epochs=2", "log.every_steps=1")
    settings += [f"model.trace={tmp_path}/trace", "schedule.shape=constant", "schedule.warmup=0"]
    folder = tmp_path / "run"
    train(folder, *settings, "train.stop_after=3", ranks=2)
    hvdtrain(*settings, f"run.dir={folder}", ranks=4).refused("batch.per_step=4")
    run = train(folder, *settings, "batch.per_step=4", ranks=4)
    epoch_of = {line["step"]: line["epoch"] for line in run.steps}
    for epoch in (0, 1):
        seen = [
            i for e in traced(tmp_path / "trace") if epoch_of[e["step"]] == epoch for i in e["ids"]
        ]
        assert sorted(seen) == list(range(96))
    assert [line["lr"] for line in run.steps[2:4]] == pytest.approx([0.08, 0.16])


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.usefixtures("each_device")
def test_three_ranks_match_a_plain_pytorch_loop(tmp_path, exact):
    settings = ["batch.max_tokens=40", "batch.per_step=4", "train.epochs=2", "log.every_steps=1"]
    settings += ["optim.lr=0.05", "optim.weight_decay=0.01", "optim.clip_norm=0.12"]
    settings += [f"train.exact={exact}", "train.bucket_mb=0.0002", f"model.trace={tmp_path}/trace"]
    run = train(tmp_path / "run", *toy("sentences", *settings), ranks=3)

    model, data = LanguageModel(), Sentences()
    model.sparse.sparse = False
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9, weight_decay=0.01)
    for line in run.steps:
        batches = [e["ids"] for e in traced(tmp_path / "trace") if e["step"] == line["step"]]
        losses, counts = zip(*(model.loss(data.collate(ids)) for ids in batches), strict=True)
        loss = sum(losses) / sum(counts)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.12)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-5)
    assert {line["grad_norm"] > 0.12 for line in run.steps} == {True, False}
    torch.testing.assert_close(run.weights, dict(model.state_dict()), atol=1e-6, rtol=0)
    for untouched in ("unused.weight", "frozen.weight"):
        assert run.weights[untouched].equal(LanguageModel().state_dict()[untouched])


@pytest.mark.parametrize("count", [25, 2])
def test_every_example_is_used_once_an_epoch_when_ranks_run_short(tmp_path, count):
    settings = [f"data.train.count={count}", "batch.size=4", "train.epochs=3", "log.every_steps=1"]
    run = train(tmp_path / "r", *toy("pictures", *settings, f"model.trace={tmp_path}/t"), ranks=3)
    for epoch in range(3):
        steps = {line["step"] for line in run.steps if line["epoch"] == epoch}
        seen = [
            i for entry in traced(tmp_path / "t") if entry["step"] in steps for i in entry["ids"]
        ]
        assert sorted(seen) == list(range(count))


def test_eval_command_gives_the_runs_figures_on_any_number_of_ranks(exact_alone):
    val = exact_alone.summary["val"]
    assert (val["examples"], val["id"]) == (11, 5.0)  # the mean of 0 to 10: each counted once
    for ranks in (None, 2, 3):
        result = hvdtrain("eval", exact_alone.path, ranks=ranks)
        assert result.status == 0, result.output
        assert json.loads(result.stdout[result.stdout.index("{") :]) == val


def test_buffers_follow_the_step_and_not_the_deal(tmp_path):
    settings = [*SIX, "model._target_=toys.Stateful", "train.exact=true", "train.max_steps=3"]
    alone, three = (train(tmp_path / str(n), *settings, ranks=n) for n in (None, 3))
    assert alone.sha == three.sha
    weights = three.weights
    assert (weights["calls"], weights["flag"], weights["level"]) == (3, True, 9)
    assert weights["mask"].tolist() == [-torch.inf, 0]
    assert weights["layers.1.num_batches_tracked"] == 3
    assert weights["table"].sum().item() == pytest.approx(3 * 4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_exact_too_with_idle_ranks(tmp_path, precision):
    settings = toy("pictures", "data.train.count=26", "batch.size=8", "batch.per_step=3")
    settings += ["train.exact=true", f"train.precision={precision}", "train.epochs=8"]
    settings += ["model.gain=1000", "optim.lr=1e-5", "log.every_steps=1"]
    alone = train(tmp_path / "alone", *settings)
    train(tmp_path / "three", *settings, "train.stop_after=7", ranks=3)
    assert train(tmp_path / "three", *settings).sha == alone.sha
    assert alone.steps[-1]["loss"] < alone.steps[0]["loss"]
    if precision == "fp16":
        assert alone.steps[0]["skipped"] == "overflow" and "skipped" not in alone.steps[-1]
        assert alone.steps[-1]["loss_scale"] < 128


def test_replicas_that_part_are_named_and_not_saved(tmp_path):
    settings = [*SIX, "model._target_=toys.Drifting", "cluster.threads=1", f"run.dir={tmp_path}"]
    hvdtrain(*settings, ranks=3).refused("rank 2", "layers.0.bias", status=1)
    assert not Run(tmp_path).checkpoints


@pytest.mark.launches
def test_late_gradient_is_an_error_whose_remedy_works(tmp_path):
    settings = [*SIX, "model._target_=toys.Reentrant", "data.val=null", "train.max_steps=2"]
    settings.append("train.bucket_mb=0.00001")
    hvdtrain(*settings, f"run.dir={tmp_path}/a", ranks=2).refused("twice.", "train.overlap=false")
    train(tmp_path / "b", *settings, "train.overlap=false", ranks=2)
