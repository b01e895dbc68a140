"""What would fail or be wrong later is found before step 1, and the rehearsal leaves no trace."""

import habits
import pytest
import torch
import users
from harness import hvdtrain, toy, train
from torch.nn import functional

from hvdtrain import Task
from hvdtrain.data.loader import LoaderOptions
from hvdtrain.training.rehearsal.stage import Stage
from hvdtrain.training.rehearsal.sums import averaged_values, whole_and_parts

SHORT = toy("rows", "batch.size=8", "batch.per_step=2", "train.max_steps=3", "optim.scaling=none")
SHORT += ["log.tensorboard=false", "log.every_steps=1"]


def model(name, **arguments):
    return [f"model._target_=users.{name}", *(f"model.{k}='{v}'" for k, v in arguments.items())]


def remembering(kind):
    return [f"hooks.memory={{_target_:users.Remembering,kind:{kind}}}"]


def findings(loss, seed=0):
    task, generator = Task(), torch.Generator().manual_seed(seed)
    task.loss = lambda batch: (loss(*batch), len(batch[0]))
    x, y = torch.randn(8, 3, generator=generator), torch.arange(8) % 3
    groups = whole_and_parts(list(range(8)))
    stage = Stage(task, LoaderOptions(torch.device("cpu"), seed), "fp32")
    batches = [(x[group], y[group]) for group in groups]
    return list(averaged_values("Task.loss", stage.loss, batches, list(map(len, groups))))


@pytest.mark.parametrize(
    ("loss", "mean"),
    [
        (lambda x, y: functional.cross_entropy(x, y), True),
        (lambda x, y: functional.cross_entropy(x, y, label_smoothing=0.1), True),
        (lambda x, y: functional.mse_loss(x, x.detach() + 1) * 0.5 + 0.1 * x.abs().mean(), True),
        (lambda x, y: x.square().sum() / len(y), True),
        (lambda x, y: x[:, 0].mean(), True),
        (lambda x, y: x[:, 0].sum(), False),
        (lambda x, y: functional.binary_cross_entropy_with_logits(x[:, 0], y.float()), True),
        (lambda x, y: functional.cross_entropy(x, y, reduction="sum"), False),
        (lambda x, y: functional.cross_entropy(x, y, reduction="sum", label_smoothing=0.1), False),
        (lambda x, y: functional.cross_entropy(x, y) * len(y), False),
        (lambda x, y: (y >= 0).sum() * functional.cross_entropy(x, y), False),
        (lambda x, y: 0.5 * x.square().sum() + 0.1 * x.mean(), False),
        (lambda x, y: x.square().mean(1).sum(), False),
        (lambda x, y: (x.square().sum() / len(y)).detach(), True),
        (
            lambda x, y: functional.cross_entropy(x @ x.T, torch.arange(len(y)), reduction="sum"),
            False,
        ),
    ],
)
def test_means_are_told_from_sums(loss, mean):
    assert bool(findings(loss)) == mean


def test_noise_in_a_loss_raises_no_false_alarm_and_seldom_hides_a_mean():
    def errors(x, y):
        return (x - torch.randn_like(x) / torch.rand(len(x), 1).add(0.3)).square()

    assert not any(findings(lambda *batch: errors(*batch).sum(), seed) for seed in range(200))
    assert (
        sum(bool(findings(lambda *batch: errors(*batch).mean(), seed)) for seed in range(50)) > 30
    )


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        (model("MeanLogged"), ["self.log('acc', ...) seems to get a mean"]),
        (
            [*model("PerExample"), "data.val={_target_:users.Rows,count:16}"],
            ["'chances' with a row", "lists are joined"],
        ),
        (model("Gathering"), ["torch.distributed.is_initialized (users.py, line", "joint_loss"]),
        (model("Synchronized"), ["hidden.1: SyncBatchNorm sees one microbatch", "GroupNorm"]),
        (model("Keeping", kind="ring"), ["buffer end, kept"]),
        (model("Keeping", kind="queue"), ["buffer kept as it would a queue"]),
        (model("Keeping", kind="total"), ["buffer kept as it would a queue"]),
        (model("Keeping", kind="unset"), ["buffer kept starts as None"]),
        (["model._target_=habits.Detector"], ["seems to return a mean"]),
        (model("Listed"), ["blocks of Listed", "nn.ModuleList"]),
        (
            remembering("Counter"),
            ["hooks.memory.seen is a Counter, but comes back as a plain dict"],
        ),
    ],
    ids=str,
)
def test_what_would_be_wrong_gets_one_warning_before_the_first_step(tmp_path, overrides, phrases):
    train(tmp_path, *SHORT, *overrides)
    before = (tmp_path / "train.log").read_text().partition("Run folder:")[0]
    assert before.count("Warning:") == 1 and all(phrase in before for phrase in phrases), before


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        (["data.train._target_=users.WithPath"], ["metadata.root is a PosixPath"]),
        (remembering("deque"), ["hooks.memory.seen is a deque"]),
        ([users.VAL, "eval.metric=val_loss"], ["not among the scores", "Did you mean loss?"]),
        ([users.VAL, "data.val.broken=17"], ["data.val cannot read example 17"]),
        (model("Keeping", kind="sparse"), ["kept of users.Keeping are sparse", "persistent=False"]),
        (model("Keeping", kind="lazy"), ["kept of users.Keeping have no shape yet"]),
        (model("Keeping", kind="double complex"), ["model.kept has the dtype torch.complex128"]),
        (model("Keeping", kind="unregistered"), ["registers the buffer kept"]),
        (
            ["hooks.new._target_=users.NewHead"],
            ["hooks.new.on_start has added or replaced head.weight"],
        ),
    ],
    ids=str,
)
def test_what_would_fail_later_is_refused_before_the_first_step(tmp_path, overrides, phrases):
    hvdtrain(*SHORT, *overrides, f"run.dir={tmp_path}/run").refused(*phrases)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        (model("Keeping", kind="unset"), ["buffer kept starts as None"]),
        (["model._target_=habits.SummingByHorovod", users.VAL], ["calls hvd.allreduce"]),
        (model("Renormalizing"), ["bias has max_norm"]),
        (model("Clustering"), ["changes the parameters encoder.weight", "rank 1"]),
        (
            model("GatheringByHorovod"),
            ["calls hvd.allgather (users.py, line", "joint_loss(embedded)"],
        ),
        ([users.VAL, "data.val.broken=9"], ["On rank 1", "data.val cannot read example 9"]),
    ],
    ids=str,
)
def test_what_would_fail_on_several_ranks_is_refused_there(tmp_path, overrides, phrases):
    hvdtrain(*SHORT, *overrides, f"run.dir={tmp_path}/run", ranks=2).refused(*phrases)
    assert not (tmp_path / "run").exists()


def test_state_that_a_hook_makes_in_its_first_step_is_refused_then(tmp_path):
    settings = [*SHORT, *remembering("deque"), "hooks.memory.at_start=false", "train.max_steps=500"]
    hvdtrain(*settings, f"run.dir={tmp_path}").refused("hooks.memory.seen is a deque")
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize("kind", ["average", "complex", "expanded", "late"])
def test_buffers_that_can_be_kept_are_and_resume_on_other_ranks(tmp_path, kind):
    settings = [*SHORT, *model("Keeping", kind=kind), "train.exact=true", "batch.shuffle=false"]
    unbroken = train(tmp_path / "unbroken", *settings)
    train(tmp_path / "run", *settings, "train.stop_after=1")
    assert train(tmp_path / "run", *settings, ranks=2).sha == unbroken.sha
    assert "Warning" not in unbroken.result.output
    if kind == "complex":
        means = users.Rows().x.view(3, 16, 6).mean(1)
        torch.testing.assert_close(
            unbroken.weights["kept"], 1j * (torch.tensor([1, 2, 4]) / 8) @ (means + 0j)
        )


def test_a_loss_may_take_a_gradient_in_evaluation(tmp_path):
    run = train(tmp_path, *SHORT, *model("Physical"), users.VAL, "optim.lr=0")
    loss, count = users.Physical().loss([users.Rows(20).x])
    assert run.summary["val"]["loss"] == pytest.approx(loss.item() / count)


def test_a_score_that_a_sample_cannot_give_is_no_reason_to_refuse(tmp_path):
    run = train(tmp_path, *SHORT, *model("Listing"), users.VAL, "eval.metric=auc", "batch.size=1")
    assert "Warning" not in run.result.output and 0 < run.summary["val"]["auc"] < 1


def test_the_rehearsal_leaves_attributes_and_weights_as_they_were(tmp_path):
    settings = [*SHORT, "batch.per_step=1", "batch.shuffle=false", users.VAL]
    counted = train(tmp_path / "counted", *settings, *model("Counting"))
    assert [line["calls"] for line in counted.steps] == [1, 2, 3]
    run = train(tmp_path / "moved", *settings, *model("Clustering"), "optim.lr=0")
    plain = users.Clustering()
    for rows in users.Rows().x.split(8)[:3]:
        plain(rows)
    assert run.weights["encoder.weight"].equal(plain.encoder.weight)


@pytest.mark.launches
def test_a_dataset_that_opens_its_file_late_still_reaches_the_workers(tmp_path, each_device):
    sets = [users.VAL, *(f"data.{name}._target_=users.OpensLate" for name in ("train", "val"))]
    run = train(
        tmp_path, *SHORT, *sets, "loader.workers=1", "batch.split=auto", "eval.every_steps=2"
    )
    assert run.summary["val"]["examples"] == 20


def test_the_rehearsal_leaves_no_trace_in_helpers_tensors_generators_or_optimizers(tmp_path):
    settings = [*SHORT, "batch.per_step=1", "batch.shuffle=false", users.VAL, "optim.lr=0"]
    run = train(tmp_path, *settings, "model._target_=habits.Stateful", "batch.split=auto")
    data, plain = users.Rows(), habits.Stateful()
    batches = list(zip(data.x.split(8), data.y.split(8), strict=True))[:3]
    expected = [plain.loss(batch)[0].item() / 8 for batch in batches]
    assert [line["loss"] for line in run.steps] == pytest.approx(expected)


def test_a_codebook_of_moving_averages_is_no_queue(tmp_path):
    assert not train(tmp_path, *SHORT, "model._target_=habits.Codebook").result.stderr


def test_an_evaluation_that_needs_training_can_be_left_out_of_the_rehearsal(tmp_path):
    settings = [*SHORT, users.VAL, "model._target_=habits.Bank"]
    assert train(tmp_path / "one", *settings, "model.needs=1").summary["val"]
    result = hvdtrain(*settings, "model.needs=3", f"run.dir={tmp_path}/three")
    assert (
        result.status == 2 and "IndexError" in result.stderr and "eval.rehearse=" in result.stderr
    )
    assert train(tmp_path / "three", *settings, "model.needs=3", "eval.rehearse=false").sha
