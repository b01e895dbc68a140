"""`train.max_examples` and `eval.max_examples`."""

import json
from collections import Counter

import numpy as np
import phased
import pytest
import torch
import toys
from harness import hvdtrain, toy, traced, train
from hypothesis import given, settings
from hypothesis import strategies as st
from mixtures import Numbers
from test_mixture import mixed
from test_phases import assert_weights, plain_update
from test_remote_shards import images, write_images

from hvdtrain.cli.arguments import load_config
from hvdtrain.config.schema import BatchConfig, Config
from hvdtrain.config.sources import Sources
from hvdtrain.data.plan import EVALUATION, Microbatch, Position
from hvdtrain.data.reading import Reader
from hvdtrain.data.source import Source
from hvdtrain.data.subset import evaluation_subset, spread, training_subset
from hvdtrain.errors import UsageError
from hvdtrain.training.resume import settings_digest

QUIET = ["log.tensorboard=false", "log.every_steps=1"]
LIMITS = ["train.max_examples=20", "eval.max_examples=7"]
PICTURES = toy("pictures", *QUIET, *LIMITS, "batch.size=3", "batch.per_step=3", "train.epochs=2")
SORTED = toy("mean", *QUIET, "train.epochs=1", "optim.lr=1e-5", "batch.size=4", "~data.train")
SORTED += [f"+data.{name}={{_target_:subsets.Sorted,count:50}}" for name in ("train", "val")]
PLAIN = ["optim.scaling=none", "optim.lr=0.1", "schedule.shape=constant", "optim.fused=false"]


def subset_of(dataset, most, **batch):
    return training_subset(Source(dataset, "data.train"), most, BatchConfig(**batch))


def epochs_of(source, count=2, seed=0, **batch):
    """Return each epoch's microbatches, with the examples numbered as in the whole set."""
    epochs = [[] for _ in range(count)]
    for step in source.plan(BatchConfig(**batch), seed, count).steps(Position(2)):
        epochs[step.epoch] += [list(map(source.number, m.examples)) for m in step.microbatches]
    return epochs


def flat(microbatches):
    return sorted(example for microbatch in microbatches for example in microbatch)


def test_a_subset_has_every_class_in_proportion_whether_they_are_sorted_or_take_turns():
    chosen = subset_of(Numbers(10_000), 1000).chosen
    assert np.bincount(chosen // 1000).tolist() == [100] * 10
    assert np.bincount(chosen % 10).min() > 70
    assert subset_of(Numbers(10_000), 5, shuffle=False).chosen.tolist() == [0, 1, 2, 3, 4]


def test_no_release_chooses_other_examples_since_a_resume_would_not_notice():
    assert spread(4, 1000).tolist() == [135, 308, 512, 766]


@pytest.mark.parametrize(
    ("limit", "packed"),
    [
        ({"size": 4}, False),
        ({"max_tokens": 12}, False),
        ({"max_tokens": 12}, True),
        ({"bucket_bounds": [3, 7], "bucket_sizes": [4, 1]}, False),
    ],
)
def test_every_epoch_and_seed_has_the_same_examples_within_their_own_sizes(limit, packed):
    dataset = Numbers(500, sized=True)
    dataset.packs_examples = packed
    source = subset_of(dataset, 30, **limit)
    epochs = epochs_of(source, **limit) + epochs_of(source, seed=1, **limit)
    assert all(flat(each) == source.chosen.tolist() for each in epochs)
    assert len(set(source.chosen)) == 30 and epochs[0] != epochs[1]
    for sizes in (dataset.sizes[microbatch] for microbatch in epochs[0]):
        assert (sizes.sum() if packed else sizes.max() * len(sizes)) <= limit.get("max_tokens", 28)
        assert len(sizes) == 1 or sizes.max() <= 3 or "bucket_sizes" not in limit


def test_an_example_keeps_its_name_its_number_in_errors_and_its_augmentation():
    whole = Source(toys.Pictures(), "data.val")
    subset = evaluation_subset(whole, 5)
    number = subset.number(4)
    ours, theirs = (
        Reader(source, 0, 1)[Microbatch(1, 0, [index])]
        for source, index in ((subset, 4), (whole, number))
    )
    assert number > 70 and ours.names == f"picture-{number}.png"
    assert torch.equal(ours.batches[0]["image"], theirs.batches[0]["image"])
    dataset = Numbers(100)
    dataset.sizes = [1] * 50 + [9] * 50
    with pytest.raises(UsageError, match=rf"1 example over .* \(number {spread(2, 100)[1]}\)"):
        subset_of(dataset, 2, max_tokens=8)


def test_a_subset_of_a_trillion_examples_needs_no_permutation_of_them():
    dataset = Numbers(10**12, sized=8, shards=[10**9] * 1000)
    for more in ({}, {"shard_window": 2}):
        source = subset_of(dataset, 100, max_tokens=64, **more)
        examples = flat(epochs_of(source, 1, max_tokens=64, **more)[0])
        assert len(set(examples)) == 100 and 10**11 < max(examples) < 10**12
    val = evaluation_subset(Source(dataset, "data.val"), 100)
    assert len(val.evaluation_plan(BatchConfig(shard_window=2), 0).epoch(EVALUATION).order) == 100


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(any),
    most=st.integers(1, 100),
    window=st.integers(1, 4),
    weighted=st.booleans(),
    interleaved=st.booleans(),
)
def test_shard_windows_and_weights_draw_from_the_subset_alone(
    lengths, most, window, weighted, interleaved
):
    count = sum(lengths)
    weights = (np.arange(count) % 3 == 0) * 1.0 if weighted else np.ones(count)
    dataset = Numbers(count, weights=weights, shards=lengths)
    if interleaved:
        dataset.shards = np.arange(count) % len(lengths)
    batch = {"size": 3, "shard_window": window, "weighted": weighted}
    source = subset_of(dataset, most, **batch)
    first, second = ([n % count for n in flat(each)] for each in epochs_of(source, **batch))
    assert weights[first].all() and set(first) == set(second)
    assert len(set(first)) == min(most, weights.sum())


def test_with_a_shard_window_a_small_subset_fills_its_microbatches_from_a_few_shards():
    dataset, batch = Numbers(1000, sized=1, shards=[20] * 50), {"max_tokens": 8, "shard_window": 4}
    dataset.packs_examples = True
    (epoch,) = epochs_of(subset_of(dataset, 16, **batch), 1, **batch)
    assert list(map(len, epoch)) == [8, 8]
    assert Counter(example // 250 for example in flat(epoch)) == dict.fromkeys(range(4), 4)
    assert len({example // 20 for example in flat(epoch)}) == 4


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.floats(0.01, 100), st.integers(1, 50)), min_size=1, max_size=4),
    st.integers(4, 120),
)
def test_a_mixtures_subset_has_the_limit_and_some_of_every_source(sources, most):
    whole = mixed(None, **{f"s{n}": (w, Numbers(length)) for n, (w, length) in enumerate(sources)})
    subset = training_subset(whole, most, BatchConfig())
    assert subset.length == min(most, whole.length) and all(part.length for part in subset.parts)
    assert len(set(map(subset.number, range(subset.length)))) == subset.length


def test_a_mixture_divides_the_limit_by_its_weights_and_an_epoch_is_the_subset():
    whole = mixed(10**6, a=(3, Numbers(10**9)), b=(1, Numbers(100)))
    first, second = map(flat, epochs_of(training_subset(whole, 16, BatchConfig()), size=4))
    assert first == second and Counter(n >= 10**9 for n in first) == {False: 12, True: 4}
    with pytest.raises(UsageError, match=r"train\.max_examples=1 cannot include each of the 2"):
        training_subset(whole, 1, BatchConfig())


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_joint_loss_on_a_subset_matches_a_plain_loop_over_those_examples(tmp_path, ranks):
    words = ["model._target_=phased.Twins", "batch.size=4", "batch.per_step=3", "train.epochs=3"]
    words += ["train.max_examples=12", "eval.max_examples=7", "batch.shuffle=false"]
    run, task = train(tmp_path, *toy("points", *QUIET, *PLAIN, *words), ranks=ranks), phased.Twins()
    optimizer = torch.optim.SGD(task.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        plain_update(optimizer, lambda b: task.joint_loss(task.embed(b)), phased.Points()[:12])
        optimizer.step()
    assert_weights(run, task)
    total, _ = task.eval().joint_loss(task.embed(phased.Points(21)[spread(7, 21).tolist()]))
    assert run.summary["val"]["loss"] == pytest.approx(total.item() / 7, rel=1e-5)


def test_one_result_on_any_ranks_and_across_a_resume_and_the_screen_says_subset(tmp_path):
    words = [*PICTURES, "train.exact=true", f"model.trace={tmp_path}/trace"]
    whole = train(tmp_path / "whole", *words)
    seen = Counter(index for entry in traced(tmp_path / "trace") for index in entry["ids"])
    assert seen == dict.fromkeys(spread(20, 96).tolist(), 2)
    train(tmp_path / "resumed", *words, "train.stop_after=2", ranks=3)
    resumed = train(tmp_path / "resumed", *words, ranks=2)
    assert resumed.sha == whole.sha and resumed.summary["val"] == whole.summary["val"]
    for output in (whole.result.output, resumed.result.output):
        assert output.count("Subset: data.train is limited to 20 of its 96 examples") == 1
        assert output.count("Subset: data.val is limited to 7 of its") == 1


def test_a_subset_trains_on_a_gpu_with_loader_workers(tmp_path, gpu):
    run = train(tmp_path / "run", *PICTURES, "loader.workers=1", f"model.trace={tmp_path}/trace")
    seen = Counter(index for entry in traced(tmp_path / "trace") for index in entry["ids"])
    assert seen == dict.fromkeys(spread(20, 96).tolist(), 2) and run.summary["val"]["examples"] == 7


def test_each_validation_set_has_a_subset_that_no_seed_or_order_changes(tmp_path):
    words = [*PICTURES, "train.max_steps=1", "~data.val"]
    words += ["+data.val={a:{_target_:toys.Pictures,count:30},b:{_target_:toys.Pictures,count:5}}"]
    for number, more in enumerate(["seed=1", "batch.shuffle=false"]):
        run = train(tmp_path / str(number), *words, more)
        val = run.summary["val"]
        assert (val["a/examples"], val["b/examples"]) == (7, 5)
        assert val["a/id"] == pytest.approx(spread(7, 30).mean())
    assert "eval.max_examples=7 leaves nothing out of data.val.b" in run.result.output


@pytest.mark.parametrize(("most", "ranks"), [(8, None), (2, 3), (1, 2)])
def test_one_batch_is_overfitted_even_with_fewer_examples_than_ranks(tmp_path, most, ranks):
    words = ["model.dropout=0", "data.train.augment=false", "train.max_steps=25", "optim.lr=0.02"]
    words += [f"train.max_examples={most}", "eval.every_steps=99", "checkpoint.every_steps=99"]
    run = train(tmp_path, *toy("pictures", *QUIET, "optim.scaling=none", *words), ranks=ranks)
    assert [line["examples"] for line in run.steps] == [most] * 25
    assert run.steps[-1]["loss"] < run.steps[0]["loss"] / 20


def test_a_limit_above_the_sets_size_changes_nothing(tmp_path):
    limits = [["train.max_examples=96", "eval.max_examples=999"], []]
    words = toy("pictures", *QUIET, "train.max_steps=2")
    runs = [train(tmp_path / str(n), *words, *each) for n, each in enumerate(limits)]
    assert runs[0].sha == runs[1].sha and runs[0].summary["val"] == runs[1].summary["val"]
    assert "Subset" not in runs[0].result.output


def test_a_resume_notices_a_changed_limit_and_goes_on_when_that_is_allowed(tmp_path):
    words = [*PICTURES, "train.max_examples=null", "eval.max_examples=null", "eval.every_steps=1"]
    train(tmp_path, *words, "train.stop_after=2")
    changes = "train.max_examples: None -> 20", "eval.max_examples: None -> 7"
    hvdtrain(*words, *LIMITS, f"run.dir={tmp_path}").refused(*changes)
    allowed = "run.allow_changes=[train.max_examples,eval.max_examples]"
    run = train(tmp_path, *words, *LIMITS, allowed)
    assert "epoch 1 starts again" in run.result.output and "Earlier scores" in run.result.output
    assert sum(line["examples"] for line in run.steps[2:]) == 40


def test_a_run_without_limits_has_the_settings_digest_that_it_had_before_the_keys():
    assert settings_digest(Config()) == "e48780028d74302987cbcb6f"


def test_the_model_gets_the_whole_sets_metadata_and_eval_and_predict_use_all_examples(tmp_path):
    run = train(tmp_path / "run", *SORTED, *LIMITS, "model._target_=subsets.Guess")
    assert run.weights["classes"] == 50 and run.summary["val"]["examples"] == 7
    assert json.loads(hvdtrain("eval", run.path).stdout)["examples"] == 50
    limited = hvdtrain("eval", run.path, "eval.max_examples=7")
    assert json.loads(limited.stdout) == run.summary["val"] and "Subset: " in limited.stderr
    predicted = hvdtrain("predict", run.path, "eval.max_examples=7")
    assert predicted.stdout.split() == list(map(str, range(50)))
    assert "eval.max_examples is ignored" in predicted.stderr


def test_reference_rows_are_computed_for_the_subset_alone_and_follow_a_new_limit(tmp_path):
    words = [*SORTED, *LIMITS, "model._target_=subsets.Anchored"]
    first = train(tmp_path, *words, "train.stop_after=1", ranks=2)
    assert "over the 20 examples of data.train" in first.result.output
    words += ["train.max_examples=30", "run.allow_changes=[train.max_examples]"]
    second = train(tmp_path, *words)
    assert "over the 30 examples of data.train" in second.result.output
    assert "examples of data.val." not in second.result.output
    assert json.loads(hvdtrain("eval", tmp_path).stdout)["examples"] == 50


def test_a_mixtures_subset_gives_one_result_across_a_resume(tmp_path):
    words = toy("mean", *QUIET, "train.max_examples=10", "batch.size=2", "batch.per_step=2")
    words += ["train.exact=true", "data.train.noise=0.1", "train.epochs=3"]
    train(tmp_path / "resumed", *words, "train.stop_after=3", ranks=2)
    assert train(tmp_path / "resumed", *words).sha == train(tmp_path / "whole", *words).sha


@pytest.mark.slow
def test_only_the_remote_shards_of_the_subset_need_to_fit_in_the_cache(tmp_path, cache):
    quarter = write_images(tmp_path / "data")
    words = ["train.max_examples=6", *QUIET]
    local = train(tmp_path / "local", *images("webdataset", tmp_path / "data"), *words)
    words = [*images("webdataset", f"file://{tmp_path}/data"), *words, f"loader.cache_gb={quarter}"]
    remote = train(tmp_path / "remote", *words)
    assert remote.sha == local.sha and "Remote data: 2 shards" in remote.result.output
    unwindowed = train(tmp_path / "all", *words, "batch.shard_window=null", "train.max_examples=3")
    assert "Remote data: 3 shards" in unwindowed.result.output


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_data_modules_sets_are_limited(tmp_path):
    words = ["model=lightning", "model.module._target_=lightning_modules.Classifier", *LIMITS]
    words += ["data=lightning", "data.module._target_=lightning_modules.Points", "batch.size=16"]
    run = train(tmp_path, *words, *QUIET, "train.epochs=2")
    assert [line["examples"] for line in run.steps] == [10] * 4
    assert run.summary["val"]["examples"] == 7


def test_plan_and_check_follow_the_subset():
    facts = json.loads(hvdtrain("plan", *PICTURES, "--json").stdout)
    assert (facts["examples"], facts["steps"]) == (20, 6)
    assert "20 examples (a subset of 96)" in hvdtrain("plan", *PICTURES).stdout
    checked = hvdtrain("check", *PICTURES, "train.max_examples=1", "train.epochs=1")
    assert checked.status == 0, checked.output
    assert "Subset: data.train is limited to 1 of its 96 examples" in checked.output


@pytest.mark.parametrize("word", ["--trainer.limit_train_batches=3", "max_train_samples=3"])
def test_another_trainers_limit_points_to_the_key_as_a_flag_or_as_an_override(word):
    hvdtrain(*PICTURES, word).refused("another trainer's", "train.max_examples=N")


def test_a_limit_below_one_is_refused():
    with pytest.raises(UsageError, match=r"eval\.max_examples is 0, but must be"):
        load_config(Sources([], None, None), ["eval.max_examples=0"], import_targets=False)
