"""Mixtures, weighted draws and packing."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from harness import hvdtrain, toy, train
from hypothesis import given, settings
from hypothesis import strategies as st
from mixtures import Mean, Numbers, Words

from hvdtrain import Mixture
from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.mixed_source import MixedSource
from hvdtrain.data.plan import EVALUATION, EpochPlan, Position
from hvdtrain.data.plan.draws import permuted
from hvdtrain.data.reading import Reader
from hvdtrain.data.source import Source

SMALL = toy("mean", "batch.size=4", "batch.per_step=3", "train.epochs=3", "log.every_steps=1")
EXACT = [*SMALL, "train.exact=true", "data.train.noise=0.1"]


def mixed(block, **sources):
    """Each source is a weight and a dataset."""
    mixture = Mixture({name: {"weight": weight} for name, (weight, _) in sources.items()}, block)
    parts = {name: Source(dataset, name) for name, (_, dataset) in sources.items()}
    return MixedSource(mixture, parts, "data.train")


def drawn(source, step):
    """Return (source's name, index) for each of a step's examples."""
    places = (
        source.locate(each) for microbatch in step.microbatches for each in microbatch.examples
    )
    return [(part.where, index) for part, index in places]


@pytest.mark.parametrize("length", [1, 5, 2**16 + 1, 2**18, 300_007])
def test_a_permutation_has_every_place_once_and_any_part_is_computed_alone(length):
    whole = permuted(np.arange(length), length, 7)
    assert np.array_equal(np.sort(whole), np.arange(length))
    assert np.array_equal(permuted(np.arange(length)[-3:], length, 7), whole[-3:])
    if length > 5:
        assert abs(np.corrcoef(whole[:-1], whole[1:])[0, 1]) < 0.02
        assert abs(np.corrcoef(whole, np.arange(length))[0, 1]) < 0.02
        assert (whole == permuted(np.arange(length), length, 8)).mean() < 0.001


@settings(max_examples=40)
@given(
    lengths=st.tuples(st.integers(1, 60), st.integers(1, 60)),
    block=st.integers(4, 90),
    size=st.integers(1, 6),
    per_step=st.integers(1, 4),
    options=st.fixed_dictionaries({"sized": st.booleans(), "shuffle": st.booleans()}),
)
def test_every_block_has_the_ratio_and_no_source_repeats_an_example_early(
    lengths, block, size, per_step, options
):
    first, second = (Numbers(length, sized=options["sized"]) for length in lengths)
    source = mixed(block, a=(3, first), b=(1, second))
    plan = source.plan(BatchConfig(size=size, shuffle=options["shuffle"]), 0, epochs=4)
    steps, seen, blocks = list(plan.steps(Position(per_step))), Counter(), {}
    for number, step in enumerate(steps):
        seen.update(drawn(source, step))
        blocks.setdefault(step.epoch, Counter()).update(name for name, _ in drawn(source, step))
        for name, length in zip("ab", lengths, strict=True):
            times = [seen[name, index] for index in range(length)]
            assert max(times) - min(times) <= 1
        assert all(len(set(map(source.siblings, m.examples))) == 1 for m in step.microbatches)
        assert list(itertools.islice(plan.steps(step.after), 1)) == steps[number + 1 :][:1]
    assert all(counts["a"] == 3 * counts["b"] > 0 for counts in blocks.values())


def test_under_a_limit_in_tokens_the_weights_are_shares_of_tokens():
    source = mixed(600, long=(1, Numbers(999, sized=20)), short=(1, Numbers(999, sized=True)))
    epoch = source.plan(BatchConfig(max_tokens=40), 0).epoch(0)
    is_long = epoch.order[epoch.bounds[:-1]] < 999
    assert epoch.sizes[is_long].sum() == pytest.approx(epoch.sizes[~is_long].sum(), rel=0.05)


def test_a_billion_examples_are_planned_a_block_at_a_time():
    source = mixed(1000, a=(3, Numbers(10**9, sized=8)), b=(1, Numbers(10**12, sized=8)))
    plan = source.plan(BatchConfig(max_tokens=64), 0)
    plan.check_fits("data.train")
    examples = plan.epoch(10**6).order
    assert len(set(examples.tolist())) == 1000 and examples.max() > 10**11
    assert source.fingerprint().startswith("1,001,000,000,000 examples")


def test_a_source_reads_a_window_of_its_shards_at_a_time():
    source = mixed(70, a=(1, Numbers(120, shards=[10] * 12)), b=(1, Numbers(9)))
    plan = source.plan(BatchConfig(size=2, shard_window=3), 0, epochs=4)
    steps = plan.steps(Position(1))
    shards = [index // 10 for step in steps for name, index in drawn(source, step) if name == "a"]
    windows = [set(shards[start : start + 30]) for start in range(0, 120, 30)]
    assert list(map(len, windows)) == [3] * 4 and windows[0] != {0, 1, 2}


def test_an_example_is_augmented_anew_in_each_pass_and_for_each_draw():
    source = mixed(16, a=(1, dataset := Numbers(2, noise=1, weights=[1, 0])))
    plan, reader = source.plan(BatchConfig(size=4, weighted=True), 0, 2), Reader(source, 0, 1)
    microbatches = [m for step in plan.steps(Position(1)) for m in step.microbatches]
    values = [value for m in microbatches for value in reader[m].batches[0]["values"].tolist()]
    assert len(set(values)) == len(values) == 32 and dataset.epoch == 15


@settings(max_examples=25)
@given(
    st.lists(st.floats(0, 9), min_size=6, max_size=6).filter(lambda w: max(w) > 0.1), st.booleans()
)
def test_each_pass_draws_an_example_in_proportion_to_its_weight(weights, in_shards):
    source = Source(Numbers(60, weights=weights * 10, shards=[20, 0, 40]), "data.train")
    plan = source.plan(BatchConfig(size=7, weighted=True, shard_window=in_shards or None), 0)
    for epoch in range(3):
        times = np.bincount(plan.epoch(epoch).order % 60, minlength=60)
        expected = np.array(weights * 10) / sum(weights) * 6
        assert times.sum() == 60 and (abs(times - expected) < 1 + 1e-9).all()
        assert not times[expected == 0].any()


def test_weights_that_nobody_asked_for_get_a_warning_and_change_nothing(said):
    plain, weighted = (Source(Numbers(6, weights=w), "data.train") for w in (None, [1, 0] * 3))
    orders = [each.plan(BatchConfig(), 0).epoch(0).order.tolist() for each in (plain, weighted)]
    assert orders[0] == orders[1] and said.text.count("batch.weighted=true") == 1


@pytest.mark.parametrize(
    ("lengths", "limit"),
    [
        (lambda random: random.lognormal(5.3, 0.8, 6000).clip(30, 1024), 1024),
        (lambda random: random.uniform(1, 1024, 6000), 1024),
        (lambda random: random.normal(80, 10, 6000), 512),
    ],
)
def test_packing_wastes_under_two_per_cent(lengths, limit):
    sizes = lengths(np.random.default_rng(0)).round().astype(np.float32)[:, None]
    plan = EpochPlan(len(sizes), sizes, BatchConfig(max_tokens=limit), 0, packed=True)
    for epoch in map(plan.epoch, (0, 1, EVALUATION)):
        totals = np.add.reduceat(sizes[epoch.order, 0], epoch.bounds[:-1])
        assert sorted(epoch.order) == list(range(len(sizes)))
        assert totals.max() <= limit and totals.mean() > 0.98 * limit
    assert plan.epoch(0)[0] != plan.epoch(1)[0]._replace(epoch=0)


@settings(max_examples=40)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=50), st.integers(1, 9), st.booleans())
def test_packs_keep_both_limits_and_every_example(lengths, most, shuffle):
    sizes = np.array(lengths, np.float32)[:, None]
    batch = BatchConfig(max_tokens=20, size=most, shuffle=shuffle)
    epoch = EpochPlan(len(sizes), sizes, batch, 0, packed=True).epoch(0)
    assert (sorted(epoch.order) if shuffle else list(epoch.order)) == list(range(len(sizes)))
    assert epoch.sizes.max() <= 20 and set(np.diff(epoch.bounds)) <= set(range(1, most + 1))


def test_a_mixture_matches_a_plain_loop_and_reports_each_source(tmp_path):
    run = train(
        tmp_path,
        *SMALL,
        "schedule.shape=constant",
        "optim.scaling=none",
        "optim.momentum=0",
        "optim.weight_decay=0",
        "optim.nesterov=false",
        ranks=2,
    )
    source = mixed(48, near=(3, Numbers(50)), far=(1, Words(7, centre=5.0)))
    task, steps = Mean(), source.plan(BatchConfig(size=4), 0, 3).steps(Position(3))
    optimizer = torch.optim.SGD(task.parameters(), run.config.optim.lr)
    for step, line in zip(steps, run.steps, strict=True):
        names, indices = zip(*drawn(source, step), strict=True)
        is_far = torch.tensor([name == "far" for name in names])
        errors = (5.0 * is_far + torch.tensor(indices) % 10 / 10 - task.mean.sum()).square()
        for name, own in (("far", errors[is_far]), ("near", errors[~is_far])):
            expected = pytest.approx(own.mean().item(), rel=1e-4) if len(own) else None
            assert line.get(f"{name}/loss") == expected
        errors.mean().backward()
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(run.weights["mean"], task.mean.detach())
    assert (line["near/passes"], line["far/passes"]) == (108 / 50, 36 / 7)
    assert "far: 12 of its 7 (1.71 passes)" in run.result.output
    assert "5.14 passes" in run.result.output


@pytest.mark.parametrize(
    "more", [[], ["batch.weighted=true", "data.train.sources.far.weights=[9,1,0,1,1,1,1]"]]
)
def test_a_mixture_has_one_result_on_any_ranks_and_across_resumes(tmp_path, more):
    whole = train(tmp_path / "whole", *EXACT, *more)
    train(tmp_path / "run", *EXACT, *more, "train.stop_after=2", ranks=3)
    train(tmp_path / "run", *EXACT, *more, "train.stop_after=7", ranks=2)
    own = ["--config-path", tmp_path / "run", "train.stop_after=null"]
    run = train(tmp_path / "run", *own, ranks=3)
    passes = [[line["far/passes"] for line in each.steps] for each in (run, whole)]
    assert run.sha == whole.sha and passes[0] == passes[1]


def test_a_mixture_has_the_cpus_result_in_loader_workers_on_a_gpu(tmp_path, standin_gpus):
    more = [*EXACT, "batch.weighted=true", "data.train.sources.far.weights=[9,1,0,1,1,1,1]"]
    run = train(tmp_path / "run", *more, "loader.workers=1", "eval.every_steps=99")
    assert "Stand-in" in run.result.output
    assert run.sha == train(tmp_path / "cpu", *more, "cluster.device=cpu").sha


def test_new_weights_on_a_resume_go_on_from_where_each_source_is(tmp_path):
    train(tmp_path, *SMALL, "train.epochs=2")
    change = [*SMALL, "data.train.sources.near.weight=1"]
    hvdtrain(*change, f"run.dir={tmp_path}").refused("data.train.sources.near.weight: 3 -> 1")
    line = train(tmp_path, *change, "run.allow_changes=[data.train]").steps[-1]
    assert (line["near/passes"], line["far/passes"]) == ((72 + 24) / 50, (24 + 24) / 7)


def test_a_run_on_one_set_goes_on_as_a_mixture_from_each_sources_start(tmp_path):
    alone = ["data=null", "+data.train={_target_:mixtures.Numbers,count:9}"]
    train(tmp_path, *SMALL, *alone, "train.epochs=2")
    assert train(tmp_path, *SMALL, "run.allow_changes=[data]").steps[-1]["far/passes"] == 12 / 7


def test_a_mixture_of_built_sets_trains_and_passes_check_and_plan(tmp_path):
    own = toy("mean", "data=null", "+data.train._target_=mixtures.built")
    assert train(tmp_path, *own, "train.epochs=1").steps[-1]["b/passes"] == 1
    assert "No findings" in hvdtrain("check", *SMALL, "data.val=null").output
    assert "48 examples" in hvdtrain("plan", *SMALL).stdout


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("data.train.sources.far.weight=0", "data.train.sources.far=null"),
        ("~data.train.sources.far.weight", "far.weight is None"),
        ("~data.train.sources.far._target_", "data.train.sources.far needs a _target_"),
        ("data.train.sources.far.cuont=1", "Did you mean data.train.sources.far.count?"),
        ("data.train.nosie=1", "data.train.nosie is an argument of no source"),
        ("data.train.sources=[a]", "must name each source"),
        ("data.train.block=1", "at least one for each source"),
        ("data.train.sources.far.count=0", "data.train.sources.far has no examples"),
        ("batch.max_tokens=9", "data.train.sources.near has no `sizes`"),
        ("batch.weighted=true data.train.weights=[1]", "near's weights must hold a number"),
        ("~data.val data.val._target_=mixtures.built", "only data.train may be one"),
    ],
)
def test_a_wrong_mixture_is_refused(tmp_path, words, phrase):
    hvdtrain(*SMALL, *words.split(), f"run.dir={tmp_path}").refused(phrase)
