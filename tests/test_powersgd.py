"""sync=powersgd: one result on any ranks, and an error that is never lost or spoilt."""

import itertools
import json

import pytest
import test_joint_loss
import test_phases
import torch
from harness import hvdtrain, toy, traced, train
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from toys import LanguageModel, Sentences

from hvdtrain.distributed.world import World
from hvdtrain.training.parallel.bucket import make_buckets
from hvdtrain.training.parallel.low_rank import LowRank, factor_elements, matrix_shape
from hvdtrain.training.parallel.wire.factors import FactorWire

LOW_RANK = ["sync=powersgd", "sync.warmup_steps=0", "sync.approximation_rank=2"]
LOW_RANK += ["log.every_steps=1", "log.tensorboard=false"]
# Its counts vary, and it has tied, frozen, unused, rarely used and sparse weights.
SENTENCES = toy("sentences", *LOW_RANK, "batch.size=3", "batch.per_step=3", "data.val=null")
SENTENCES += ["train.max_steps=10", "optim.weight_decay=0", "optim.lr=0.5", "optim.scaling=none"]
TRANSFORMER = toy("transformer", *LOW_RANK, "batch.size=3", "batch.per_step=6", "optim.lr=0.05")
TRANSFORMER += ["train.max_steps=10", "optim.scaling=none", "optim.clip_norm=1"]
TRANSFORMER += ["checkpoint.every_steps=100", "checkpoint.keep_best=0"]


def assert_alike(run, other):
    torch.testing.assert_close(run.weights, other.weights, rtol=0, atol=1e-5)


def saved_errors(run):
    saved = load_file(run.checkpoints[-1] / "state.safetensors")
    return {name.split("#")[0]: each for name, each in saved.items() if ".error#" in name}


class PlainPowerSgd:
    """The paper's algorithm for one process and one matrix, in float64."""

    def __init__(self, name, parameter):
        self.random = LowRank(name, parameter, parameter.shape, 2).query.T.double()
        self.query, self.error = self.random, 0

    def approximate(self, gradient, share_of_error):
        left, triangle = torch.linalg.qr((gradient + share_of_error * self.error) @ self.query)
        left, whole = left * triangle.diagonal().sign(), gradient + self.error
        right = whole.T @ left
        self.query, self.error = right / right.norm() + self.random, whole - left @ right.T
        return left @ right.T


@pytest.mark.parametrize(("ranks", "warm_up"), [(None, 0), (2, 3), (3, 0)])
def test_it_matches_a_plain_loop_and_saves_the_whole_error(tmp_path, ranks, warm_up):
    settings = [*SENTENCES, f"sync.warmup_steps={warm_up}", f"model.trace={tmp_path}/trace"]
    settings += ["optim.momentum=0", f"train.bucket_mb={0.0001 if ranks else 1}"]
    run = train(tmp_path / "run", *settings, ranks=ranks)
    data, model, last_count = Sentences(), LanguageModel().double(), 0
    plain = {n: PlainPowerSgd(n, p.float()) for n, p in model.named_parameters() if p.dim() == 2}
    for step, entries in itertools.groupby(traced(tmp_path / "trace"), lambda entry: entry["step"]):
        losses, counts = zip(*(model.loss(data.collate(e["ids"])) for e in entries), strict=True)
        (sum(losses) / (count := int(sum(counts)))).backward()
        used = {name: p for name, p in model.named_parameters() if p.grad is not None}
        for name, parameter in used.items():
            parameter.grad = parameter.grad.to_dense()
            if name in plain and step > warm_up:
                parameter.grad = plain[name].approximate(parameter.grad, last_count / count)
        norm = torch.nn.utils.get_total_norm([p.grad for p in used.values()])
        assert run.steps[step - 1]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        torch.optim.SGD(model.parameters(), run.steps[step - 1]["lr"]).step()
        model.zero_grad()
        last_count = count
    torch.testing.assert_close(run.weights, model.float().state_dict(), rtol=0, atol=1e-5)
    errors = saved_errors(run)
    for name in ("embedding.weight", "sparse.weight", "rare.weight"):
        saved = errors[f"state.sync.matrices.{name}.error"]
        assert saved.any()
        torch.testing.assert_close(saved, plain[name].error.float(), rtol=0, atol=1e-5)


def test_one_result_on_any_ranks_and_across_resumes_in_a_fraction_of_the_bytes(tmp_path):
    one, *more = (train(tmp_path / str(n), *TRANSFORMER, ranks=n) for n in (None, 2, 3))
    train(tmp_path / "resumed", *TRANSFORMER, "train.stop_after=3", "train.overlap=false", ranks=3)
    train(tmp_path / "resumed", *TRANSFORMER, "train.stop_after=6", "train.bucket_mb=0.001")
    for run in (*more, train(tmp_path / "resumed", *TRANSFORMER, ranks=2)):
        assert_alike(run, one)
    ring = train(tmp_path / "ring", *TRANSFORMER, "sync=ring", ranks=2)
    sent = [run.summary["speed"]["bytes_sent"] for run in (more[0], ring)]
    assert sent[0] < sent[1] / 2  # with the save, which sends the whole error
    assert (ring.weights["head.weight"] - one.weights["head.weight"]).abs().max() > 1e-3


def test_resume_at_one_of_its_checkpoints_is_bit_identical_and_goes_on_with_the_warm_up(tmp_path):
    settings = [*TRANSFORMER, "optim=adamw", "optim.lr=0.01", "checkpoint.every_steps=2"]
    settings += ["sync.warmup_steps=3", "train.bucket_mb=0.004", "data.val=null"]
    for step in (2, 6):
        train(tmp_path / "resumed", *settings, f"train.stop_after={step}", ranks=3)
    resumed = train(tmp_path / "resumed", *settings, ranks=3)
    assert resumed.sha == train(tmp_path / "unbroken", *settings, ranks=3).sha


def test_skipped_steps_and_the_loss_scale_leave_no_trace_in_the_error(tmp_path):
    settings = toy("pictures", *LOW_RANK, "sync.approximation_rank=1", "data.train.poisoned=[5]")
    settings += ["batch.size=8", "batch.per_step=2", "train.epochs=2", "optim.lr=0.002"]
    one, two = (train(tmp_path / str(ranks), *settings, ranks=ranks) for ranks in (None, 2))
    assert one.summary["skipped_steps"] == two.summary["skipped_steps"] == 2
    assert_alike(two, one)
    scaled = train(tmp_path / "scaled", *SENTENCES, "train.precision=fp16", "optim.lr=0.01")
    plain = train(tmp_path / "plain", *SENTENCES, "optim.lr=0.01")
    sizes = [[e.norm().item() for e in saved_errors(run).values()] for run in (scaled, plain)]
    assert sum(sizes[0]) == pytest.approx(sum(sizes[1]), rel=0.5)


def test_a_clipped_surge_does_not_linger_in_the_error(tmp_path):
    settings = [*TRANSFORMER, "model._target_=transformer.Surging", "data.val=null"]
    norms = [line["grad_norm"] for line in train(tmp_path, *settings).steps]
    assert norms[2] > 1e4 and max(norms[3:]) < 20


def test_layers_keep_their_error_while_frozen_also_across_a_resume(tmp_path):
    settings = [*TRANSFORMER, "hooks.pause._target_=transformer.RestingBlock"]
    unbroken = train(tmp_path / "unbroken", *settings)
    for step, ranks in ((4, 2), (5, 3)):
        train(tmp_path / "resumed", *settings, f"train.stop_after={step}", ranks=ranks)
    assert_alike(train(tmp_path / "resumed", *settings, ranks=2), unbroken)


def test_the_error_follows_a_parameter_into_another_layout():
    weight, wire = torch.nn.Parameter(torch.zeros(20, 4, 3, 3)), FactorWire(World(), 2)
    wire.attach(make_buckets([("weight", weight)], 1))
    error = wire.low_ranks["weight"].error.copy_(torch.arange(720.0).view_as(weight))
    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    wire.attach(make_buckets([("weight", weight)], 1))
    moved = wire.low_ranks["weight"].error
    assert moved.stride() == weight.stride() and torch.equal(moved, error)


def test_plan_needs_a_run_that_has_computed_factors_too(tmp_path):
    train(tmp_path, *TRANSFORMER)
    plan = ["plan", *TRANSFORMER, "--measured", tmp_path, "--link", "1Mbit", "--json"]
    alone, two, *_ = json.loads(hvdtrain(*plan).stdout)["predictions"]
    # The 63 kB of its gradients would take half a second.
    assert 0.05 < two["step_seconds"] < 0.2 + alone["step_seconds"]
    hvdtrain(*plan[:-1], "sync=ring").refused("Measure a run with sync=ring")


@pytest.mark.parametrize("case", [test_phases.UNLIKE, test_joint_loss.JOINT], ids=["gan", "joint"])
def test_phases_and_joint_losses_have_one_result(tmp_path, case):
    settings = [*case, *LOW_RANK, "sync.approximation_rank=1"]
    one = train(tmp_path / "one", *settings)
    train(tmp_path / "resumed", *settings, "train.stop_after=3", ranks=3)
    assert_alike(train(tmp_path / "resumed", *settings, ranks=2), one)
    assert any(error.any() for error in saved_errors(one).values())


def test_resume_may_change_the_rank_or_the_method_and_says_what_is_dropped(tmp_path):
    train(tmp_path, *TRANSFORMER, "sync=fp16", "train.stop_after=2")
    train(tmp_path, *TRANSFORMER, "train.stop_after=4")
    wider = train(tmp_path, *TRANSFORMER, "sync.approximation_rank=3", "train.stop_after=6")
    # At this rank, only the matrices of 22 x 22 travel whole.
    widest = train(tmp_path, *TRANSFORMER, "sync.approximation_rank=6", "train.stop_after=8")
    assert len(saved_errors(widest)) == 10 and "blocks.2.out.weight" in widest.result.output
    ring = train(tmp_path, *TRANSFORMER, "sync=ring")
    assert ["error feedback" in run.result.output for run in (wider, ring)] == [False, True]
    assert ring.summary["status"] == "finished" and not saved_errors(ring)


@pytest.mark.parametrize(
    "override", ["train.exact=true", "train.shard=optimizer", "sync.approximation_rank=0"]
)
def test_what_cannot_work_is_refused(tmp_path, override):
    hvdtrain(*TRANSFORMER, override, f"run.dir={tmp_path}").refused(override.split("=")[0])


@given(st.integers(0, 99), st.integers(0, 5), st.sampled_from([1e-15, 1, 1e12]), st.booleans())
def test_a_gradient_is_its_approximation_plus_the_error_whatever_its_rank(seed, rank, size, last):
    generator = torch.Generator().manual_seed(seed)
    left, right = (torch.randn(n, rank, generator=generator) for n in (20, 36))
    gradient = (size * left @ right.T).view(20, 4, 3, 3)
    gradient = gradient.contiguous(memory_format=torch.channels_last) if last else gradient
    matrix, flat = LowRank("weight", gradient, matrix_shape(gradient, 3), 3), torch.zeros(720)
    matrix.bind(flat, torch.zeros(60), torch.zeros(108))
    applied = flat.as_strided(gradient.shape, gradient.stride()).copy_(gradient)
    matrix.write_left(1)
    matrix.write_right(torch.tensor(1.0))
    matrix.commit(norm := matrix.norm().item(), 1)
    torch.testing.assert_close(applied + matrix.error, gradient, rtol=0, atol=1e-5 * size)
    assert norm == pytest.approx(applied.double().norm().item(), rel=1e-3)
    assert rank > 3 or matrix.error.abs().max() <= 1e-2 * size
    assert torch.linalg.matrix_rank(matrix.query) == 3


def test_only_matrices_that_shrink_by_half_are_factored():
    shapes = {(): 1, (4096,): 4096, (1, 4096): 4096, (16, 15): 240, (16, 16): 128}
    shapes |= {(1, 100, 50): 600, (64, 8, 3, 3): 544}
    assert {shape: factor_elements(torch.empty(shape), 4) for shape in shapes} == shapes
    assert matrix_shape(torch.empty(30, 50).T, 4) == (30, 50)
