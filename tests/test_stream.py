"""Which rank computes what, and the one stream of steps that the loop and the loader share."""

import collections
import itertools
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.config.schema import BatchConfig
from hvdtrain.data.plan import EpochPlan, Microbatch, Position, Step
from hvdtrain.monitor.timings import Column
from hvdtrain.training.assignment import Balancer, assign_by_speed, busiest_loads
from hvdtrain.training.progress import Progress
from hvdtrain.training.stream import StepStream


class Listed:
    """A plan whose steps have these many microbatches, and which may then fail."""

    def __init__(self, counts, error=None):
        self.counts, self.error = counts, error

    def steps(self, position):
        for number, count in enumerate(self.counts):
            yield Step([Microbatch(number, slot, [0]) for slot in range(count)], position)
        if self.error:
            raise self.error


def stream(plan, rank=0, balancer=None, max_steps=None, step=0):
    """Its `batches` are the microbatches that the loader would be asked for."""
    progress = Progress(Position(2), step=step)
    return StepStream(plan, max_steps, progress, balancer or Balancer(3, False, 2), rank, iter)


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=3), st.integers(0, 5))
def test_assigning_by_speed_finishes_as_early_as_any_way_that_gives_all_work(seconds, more):
    def finish(owners):
        return max(seconds[rank] * count for rank, count in collections.Counter(owners).items())

    ranks, owners = range(len(seconds)), assign_by_speed(len(seconds) + more, seconds)
    assert set(owners) == set(ranks) and len(owners) == len(seconds) + more
    others = itertools.combinations_with_replacement(ranks, more)
    assert finish(owners) == pytest.approx(min(finish([*ranks, *rest]) for rest in others))


def test_the_costliest_microbatch_is_paired_with_the_cheapest():
    assert busiest_loads([np.array([9.0, 6, 5, 1]), np.array([2.0])], 2).tolist() == [11, 2]


@given(st.lists(st.integers(1, 7), min_size=1, max_size=30), st.integers(1, 5))
def test_ranks_that_read_unequally_far_ahead_run_each_microbatch_once(counts, lookahead):
    chance = np.random.default_rng(0)
    streams = [stream(Listed(counts), rank, Balancer(3, True, lookahead)) for rank in range(3)]
    depths = (lookahead, 1, lookahead // 2 + 1)
    asked = [
        collections.deque(itertools.islice(each.batches, depth))
        for each, depth in zip(streams, depths, strict=True)
    ]
    for count in counts:
        steps, timings = [each.next_step() for each in streams], chance.random((3, len(Column)))
        assert sorted(slot for step in steps for slot in step.slots) == list(range(count))
        assert {len(step.rounds) for step in steps} == {max(len(step.slots) for step in steps)}
        for each, step, queue in zip(streams, steps, asked, strict=True):
            assert step.rounds[len(step.rounds) - len(step.slots) :] == step.slots
            for slot in step.slots:
                assert queue.popleft() == step.microbatches[slot]
                queue.extend(itertools.islice(each.batches, 1))
            each.balancer.record(count, timings)
    assert not any(asked)


def test_a_slow_rank_is_given_less_once_its_timings_are_due():
    balancer, timings = Balancer(2, True, lookahead=1), np.ones((2, len(Column)))
    timings[1, Column.BACKWARD] = 10
    shares = []
    for _ in range(3):
        shares.append(balancer.assign(10).count(1))
        balancer.record(10, timings)
    assert shares == [5, 5, 2]


def test_the_loader_is_not_asked_for_what_follows_the_last_step():
    batch = BatchConfig(size=2)
    by_epochs = stream(EpochPlan(8, None, batch, 0, epochs=3))
    by_steps = stream(EpochPlan(8, None, batch, 0), max_steps=9, step=4)
    assert [len(list(each.batches)) for each in (by_epochs, by_steps)] == [6, 5]
    assert by_epochs.total_steps(Progress(Position(2))) == 6 and by_steps.next_step().number == 5


def test_a_rank_with_no_work_keeps_no_steps():
    steps = stream(Listed([2] * 100), rank=2)
    first = weakref.ref(steps.next_step())
    steps.next_step()
    assert first() is None


def test_a_failure_to_plan_reaches_the_loop_though_the_loader_met_it_first():
    steps = stream(Listed([1], MemoryError()))
    with pytest.raises(MemoryError):
        list(steps.batches)
    assert steps.next_step().number == 1
    with pytest.raises(MemoryError):
        steps.next_step()


def test_the_digest_follows_the_order_of_examples_and_of_microbatches():
    def digest(seed=0, size=2, per_step=2, epoch=0):
        return EpochPlan(20, None, BatchConfig(size=size), seed).digest(Position(per_step, epoch))

    assert digest() == digest()
    assert len({digest(), digest(seed=1), digest(size=4), digest(per_step=3), digest(epoch=1)}) == 5
