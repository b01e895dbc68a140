"""train.shard changes who holds what, and never the result."""

import json

import pytest
import torch
from harness import Run, hvdtrain, toy, train
from safetensors.torch import load_file, save_model
from transformer import Text, Transformer

LEVELS = ["optimizer", pytest.param("weights", marks=pytest.mark.slow)]
FLOATS = toy("transformer", "optim=adamw", "batch.size=3", "batch.per_step=5", "train.epochs=2")
FLOATS += ["optim.clip_norm=0.5", "log.every_steps=1", "train.bucket_mb=0.004"]
EXACT = [*FLOATS, "train.exact=true", "optim.fused=false"]
UNFUSED = [word for word in EXACT if word != "optim.fused=false"]
WAYWARD = [*EXACT, "model._target_=transformer.Wayward"]
MEDDLER = "hooks.meddler._target_=transformer.Meddler"


def figures(run):
    return [[line[key] for key in ("loss", "lr", "grad_norm")] for line in run.steps]


def state(run):
    tensors = load_file(run.checkpoints[-1] / "state.safetensors")
    return {name.partition("#")[0]: tensor for name, tensor in tensors.items()}


def assert_same_run(run, expected):
    assert run.sha == expected.sha
    assert run.summary["val"] == pytest.approx(expected.summary["val"], rel=1e-6)
    torch.testing.assert_close(figures(run), figures(expected), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(state(run), state(expected), rtol=0, atol=0)


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    """Return a function that gives the one-process run of some settings."""
    runs = {}

    def get(*settings):
        if settings not in runs:
            runs[settings] = train(tmp_path_factory.mktemp("unsharded"), *settings)
        return runs[settings]

    return get


@pytest.mark.parametrize("ranks", [None, 2, 3, pytest.param(4, marks=pytest.mark.launches)])
@pytest.mark.parametrize("level", LEVELS)
def test_exact_run_has_one_hash_at_every_level(unsharded, tmp_path, level, ranks):
    run = train(tmp_path, *EXACT, f"train.shard={level}", ranks=ranks)
    assert_same_run(run, unsharded(*EXACT))
    assert ("Sharding:" in run.result.output) == bool(ranks)
    assert sum(line["grad_norm"] > 0.5 for line in run.steps) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [EXACT, [*WAYWARD, "train.ema_decay=0.9"]], ids=["", "wayward"]
)
def test_resumes_that_change_level_and_ranks_match_the_unbroken_run(unsharded, tmp_path, settings):
    jobs = [("none", 2), ("weights", 3), ("optimizer", 2), ("weights", 2), ("optimizer", 3)]
    for step, (level, ranks) in enumerate(jobs, 2):
        run = train(
            tmp_path, *settings, f"train.shard={level}", f"train.stop_after={step}", ranks=ranks
        )
        assert "last bits" not in run.result.output
    assert_same_run(train(tmp_path, *settings), unsharded(*settings))


@pytest.mark.parametrize("level", LEVELS)
def test_fused_run_that_resumes_sharded_is_warned(tmp_path, level):
    train(tmp_path, *UNFUSED, "train.stop_after=2")
    run = train(tmp_path, *UNFUSED, f"train.shard={level}", ranks=2)
    assert (
        f"Warning: train.shard goes from none to {level}, which changes the last"
        in run.result.output
    )


@pytest.mark.parametrize("level", LEVELS)
def test_sharded_ranks_match_a_plain_pytorch_loop(tmp_path, level):
    # One step holds all the data, so the plain loop needs no plan.
    settings = [*FLOATS, "model.dropout=0", "data.train.count=15", "optim.eps=1e-4"]
    start = Transformer(dropout=0)
    (tmp_path / "start").mkdir()

    save_model(start, tmp_path / "start/model.safetensors")
    settings += [f"train.init_from={tmp_path}/start", "train.epochs=3", "log.weight_norm=true"]
    run = train(tmp_path / "run", *settings, f"train.shard={level}", ranks=3)
    optimizer = torch.optim.AdamW(start.parameters(), eps=1e-4)
    for line in run.steps:
        optimizer.zero_grad()
        loss, count = start.loss(Text(15).rows)
        (loss / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(start.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        weight_norm = torch.nn.utils.get_total_norm(start.parameters())
        expected = [loss.item() / count, norm.item(), weight_norm.item()]
        assert [line[k] for k in ("loss", "grad_norm", "weight_norm")] == pytest.approx(
            expected, 1e-5
        )
    torch.testing.assert_close(run.weights, dict(start.state_dict()), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["batch.split=2"],
        ["train.precision=bf16"],
        *([f"model._target_=transformer.{name}"] for name in ("Quirky", "Sidelined")),
    ],
    ids="".join,
)
@pytest.mark.parametrize("level", LEVELS)
def test_float_sums_agree_after_a_step(unsharded, tmp_path, level, more):
    settings = [*FLOATS, "optim=sgd", "train.max_steps=1", "schedule.warmup=0", *more]
    run = train(tmp_path, *settings, f"train.shard={level}", ranks=3)
    torch.testing.assert_close(run.weights, unsharded(*settings).weights, atol=1e-6, rtol=0)


CASES = {
    "own paths, idle ranks": [*WAYWARD, "data.train.count=46", "data.val.count=4"],
    "bf16": [*WAYWARD, "train.precision=bf16"],
    "fp16": [*EXACT, "train.precision=fp16"],
    "recomputation": [*EXACT, "model.recompute=true", "optim.clip_value=0.001"],
    "initialize": [*EXACT, "model._target_=transformer.Parametrized"],
    "second losses": [*EXACT, "model._target_=transformer.Sidelined"],
    "second losses, recomputed": [
        *EXACT,
        "model._target_=transformer.Sidelined",
        "model.recompute=1",
    ],
    "named units": [*EXACT, "train.shard_units=[Block,blocks.*.up,norm]"],
    "muon": [*UNFUSED, "optim=muon", "model._target_=transformer.Wayward"],
    "adafactor": [*UNFUSED, "optim._target_=torch.optim.Adafactor"],
    "lamb": [*UNFUSED, "optim._target_=transformer.Lamb"],
    "nadam": [*UNFUSED, "optim._target_=torch.optim.NAdam", "model._target_=transformer.Wayward"],
    "adagrad": [*UNFUSED, "optim._target_=torch.optim.Adagrad"],
    "sparse": toy(
        "sentences",
        "train.exact=true",
        "optim.fused=false",
        "batch.size=4",
        "batch.per_step=4",
        "train.epochs=2",
        "log.every_steps=1",
    ),
    "channels-last": toy(
        "pictures",
        "train.exact=true",
        "optim.fused=false",
        "batch.size=8",
        "batch.per_step=4",
        "train.epochs=2",
        "optim.clip_norm=0.1",
        "train.weight_noise=0.01",
        "log.every_steps=1",
    ),
}
CASES["ambiguous layouts"] = [*CASES["channels-last"], "model._target_=toys.Layouts"]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_feature_gives_the_unsharded_bits_across_a_resume(unsharded, tmp_path, case):
    train(tmp_path, *CASES[case], "train.shard=weights", "train.stop_after=2", ranks=3)
    train(tmp_path, *CASES[case], "train.shard=optimizer", "train.stop_after=4", ranks=3)
    run = train(tmp_path, *CASES[case], "train.shard=weights", ranks=2)
    assert_same_run(run, unsharded(*CASES[case]))


@pytest.mark.parametrize("level", LEVELS)
def test_hooks_see_and_change_whole_tensors(unsharded, tmp_path, level):
    train(tmp_path, *EXACT, MEDDLER, f"train.shard={level}", "train.stop_after=3", ranks=2)
    run = train(tmp_path, *EXACT, MEDDLER, f"train.shard={level}", ranks=3)
    assert_same_run(run, expected := unsharded(*EXACT, MEDDLER))
    seen = [torch.load(each.path / "seen.pt") for each in (run, expected)]
    torch.testing.assert_close(*seen, rtol=0, atol=0)


@pytest.mark.slow
def test_eval_predict_and_export_of_a_sharded_run(unsharded, tmp_path):
    settings = [*WAYWARD, "train.ema_decay=0.9", "checkpoint.every_steps=2"]
    run = train(tmp_path / "run", *settings, "train.shard=weights", ranks=2)
    expected = unsharded(*settings)
    scored = hvdtrain("eval", run.path, ranks=3)
    assert (
        "Sharding: weights over 3" in scored.stderr
        and json.loads(scored.stdout) == run.summary["val"]
    )
    assert (
        hvdtrain("predict", run.path, ranks=3).stdout == hvdtrain("predict", expected.path).stdout
    )
    for name, each in (("a", run), ("b", expected)):
        assert hvdtrain("export", each.path, tmp_path / name, "--average", 2).status == 0
    exports = [load_file(tmp_path / name / "model.safetensors") for name in "ab"]
    torch.testing.assert_close(*exports, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("model._target_=transformer.Regularized", "uses a weight of blocks.1 outside"),
        ("model._target_=transformer.Clamping", "changes weights of blocks.1"),
        ("model._target_=transformer.Penalized", "a backward pass of its own"),
        ("model._target_=transformer.Forgetful", "leaves blocks.0.norms.0.weight"),
        ("model._target_=transformer.TiesLate", "replaces blocks.1.up.weight"),
        ("train.shard_units=[Blok]", "The classes are Embedding, Block"),
        ("train.shard_units=[head]", "head, which shares weights"),
        ("train.compile=true", "does not work with train.compile"),
        ("batch.deal=speed", "Set batch.deal=even"),
        ("train.exact=true batch.split=2", "Set batch.split=1"),
        ("train.exact=true optim.fused=true", "Set optim.fused=false"),
    ],
)
def test_what_cannot_be_sharded_is_refused_before_step_1(tmp_path, override, phrase):
    result = hvdtrain(
        *FLOATS, "train.shard=weights", *override.split(), f"run.dir={tmp_path}", ranks=2
    )
    result.refused(phrase)
    assert "step 1/" not in result.output


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("sync=fp16", "Set sync=ring"),
        ("optim._target_=transformer.Lamb optim.overall=true", "depend on the others"),
        ("optim._target_=schedulefree.AdamWScheduleFree", "different weights for evaluation"),
    ],
)
@pytest.mark.parametrize("level", LEVELS)
def test_what_cannot_be_divided_is_refused(tmp_path, level, override, phrase):
    words = [*FLOATS, f"train.shard={level}", *override.split(), f"run.dir={tmp_path}"]
    hvdtrain(*words, ranks=2).refused(phrase)


@pytest.mark.parametrize("model", ["Regularized", "Clamping", "Penalized"])
def test_sharded_optimizer_takes_any_task(unsharded, tmp_path, model):
    settings = [*EXACT, f"model._target_=transformer.{model}", "train.weight_noise=0.01"]
    settings += ["batch.split=2", "train.max_steps=2"]
    assert (
        train(tmp_path, *settings, "train.shard=optimizer", ranks=2).sha == unsharded(*settings).sha
    )


@pytest.mark.launches
@pytest.mark.parametrize(
    ("hook", "phrase"),
    [
        ("OneSided", "norm.weight is changed on some ranks only"),
        ("Unfollowed,how:state", "run.optimizer.state is divided"),
        ("Unfollowed,how:call", "replaced, as by functional_call"),
    ],
)
def test_hook_that_sharding_cannot_follow_is_an_error(tmp_path, hook, phrase):
    words = [*FLOATS, "train.shard=weights", f"hooks.a={{_target_:transformer.{hook}}}"]
    result = hvdtrain(*words, f"run.dir={tmp_path}", ranks=2, launcher="gloo")
    assert phrase in result.output and result.status
    assert not Run(tmp_path).checkpoints


def test_method_named_initialize_that_the_task_calls_itself_is_left_alone(tmp_path):
    settings = [*FLOATS, "model._target_=transformer.InitializesItself", "optim.lr=0"]
    weights = train(tmp_path, *settings, "train.max_steps=1").weights
    assert weights["norm.weight"].eq(1).all() and weights["blocks.0.up.weight"].std() < 0.03
