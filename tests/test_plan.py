import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import UsageError
from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import EpochPlan, Position
from hvdtrain.training.assignment import assign_evenly


@st.composite
def plans(draw):
    length, columns = draw(st.integers(1, 300)), draw(st.integers(0, 2))
    seed = draw(st.integers(0, 99))
    sizes = np.random.default_rng(seed).integers(1, 40, (length, columns)).astype(np.float32)
    batch = BatchConfig(size=draw(st.none() | st.integers(1, 20)))
    if columns:
        setattr(
            batch,
            draw(st.sampled_from(["max_tokens", "max_seconds"])),
            draw(st.none() | st.integers(80, 400)),
        )
    return EpochPlan(length, sizes if columns else None, batch, seed)


def rest_of_epoch(plan, position):
    return list(itertools.takewhile(lambda s: s.epoch == position.epoch, plan.steps(position)))


def examples_of(steps):
    return [index for step in steps for part in step.microbatches for index in part.examples]


@given(plans(), st.integers(1, 9), st.integers(0, 3))
def test_every_example_is_in_one_microbatch_within_the_limits(plan, per_step, epoch):
    steps = rest_of_epoch(plan, Position(per_step, epoch))
    assert sorted(examples_of(steps)) == list(range(plan.length))
    assert len(steps) == plan.steps_until(Position(per_step, epoch), epoch + 1)
    for part in (part for step in steps for part in step.microbatches):
        limits = plan._batcher
        assert 0 < len(part.examples) <= limits.most
        if limits.budget:
            assert len(part.examples) * limits.sizes[part.examples].max(0).sum() <= limits.budget
    counts = sorted(len(step.microbatches) for step in steps)
    assert set(counts[2:]) <= {per_step}
    assert len(counts) == 1 or counts[0] >= per_step // 2


@given(plans(), st.lists(st.tuples(st.integers(1, 8), st.integers(0, 5)), min_size=1, max_size=4))
def test_changing_the_step_size_mid_epoch_loses_and_repeats_nothing(plan, changes):
    position, done = Position(2), []
    for per_step, count in changes:
        if position.epoch == 0:
            position = position.resized(per_step)
            done += (taken := rest_of_epoch(plan, position)[:count])
            position = taken[-1].after if taken else position
    done += rest_of_epoch(plan, position) if position.epoch == 0 else []
    assert sorted(examples_of(done)) == list(range(plan.length))


@given(plans(), st.integers(1, 5), st.integers(0, 30))
def test_resuming_continues_the_same_steps(plan, per_step, skip):
    steps = list(itertools.islice(plan.steps(Position(per_step)), skip + 4))
    fresh = EpochPlan(plan.length, plan._batcher.sizes, plan.batch, plan.seed)
    assert list(itertools.islice(fresh.steps(steps[skip].after), 3)) == steps[skip + 1 :]


@given(st.integers(1, 100), st.integers(1, 30))
def test_deal_is_even(count, ranks):
    shares = np.bincount(assign_evenly(count, ranks), minlength=ranks)
    assert shares.sum() == count and shares.max() - shares.min() <= 1


def test_leftovers_are_evened_out():
    assert sorted(EpochPlan(25, None, BatchConfig(size=4), 0).epoch(0).costs) == [
        2,
        3,
        4,
        4,
        4,
        4,
        4,
    ]
    by_tokens = EpochPlan(25, np.full((25, 1), 10, np.float32), BatchConfig(max_tokens=40), 0)
    assert sorted(by_tokens.epoch(0).costs) == [20, 30, 40, 40, 40, 40, 40]


@pytest.mark.parametrize("count", [40, 4000])
def test_membership_changes_every_epoch_even_if_all_lengths_differ(count):
    sizes = np.geomspace(1, 1000, count, dtype=np.float32)[:, None]
    plan = EpochPlan(count, sizes, BatchConfig(size=4), 0)
    first, second = (
        {frozenset(epoch[n].examples) for n in range(len(epoch))}
        for epoch in map(plan.epoch, (0, 1))
    )
    assert len(first & second) < len(first) * 0.7


def test_example_over_the_limit_is_refused_with_the_limit_that_fits():
    plan = EpochPlan(3, np.array([[5], [70], [9]], np.float32), BatchConfig(max_tokens=50), 0)
    with pytest.raises(UsageError, match=r"number 1\).*batch.max_tokens=70"):
        plan.check_fits("data.train")


@given(st.lists(st.integers(1, 30), min_size=1, max_size=200))
def test_a_microbatch_keeps_the_limit_of_its_longest_examples_bucket(lengths):
    sizes = np.array(lengths, np.float32)[:, None]
    epoch = EpochPlan(
        len(sizes), sizes, BatchConfig(bucket_bounds=[10, 20], bucket_sizes=[8, 3]), 0
    ).epoch(0)
    groups = [epoch[number].examples for number in range(len(epoch))]
    assert sorted(itertools.chain(*groups)) == list(range(len(sizes)))
    assert all(len(group) <= (8 if sizes[group].max() <= 10 else 3) for group in groups)
    assert max(lengths) > 10 or len(groups) == -(-len(sizes) // 8)
