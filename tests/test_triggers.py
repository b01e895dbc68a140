"""When a run evaluates, saves, pauses and finishes."""

import pytest

from hvdtrain.config.checks import to_config
from hvdtrain.data.plan import Position
from hvdtrain.distributed.signals import Signals
from hvdtrain.training import requests
from hvdtrain.training.progress import Progress
from hvdtrain.training.triggers import PauseOrSaveRequests, Triggers


def triggers(has_val=True, **sections):
    config = to_config({"data": {"val": {"_target_": "any"}}, **sections})
    return Triggers(config.train, config.eval, config.checkpoint, has_val)


def at(step, scores=None, epoch_length=5):
    return Progress(Position(1, step // epoch_length), step=step, scores=scores or {})


def steps_where(decide):
    return [step for step in range(1, 13) if decide(at(step), step % 5 == 0)]


def test_evaluation_comes_each_epoch_or_period_and_at_the_end():
    assert steps_where(triggers(train={"max_steps": 12}).should_evaluate) == [5, 10, 12]
    periodic = triggers(train={"max_steps": 12}, eval={"every_steps": 7})
    assert steps_where(periodic.should_evaluate) == [7, 12]
    assert steps_where(triggers(has_val=False, train={"max_steps": 12}).should_evaluate) == []


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, [5, 10]),
        ({"every_steps": 4}, [4, 8, 12]),
        ({"keep_every": 6}, [5, 6, 10, 12]),
        ({"every_steps": 9, "keep_every": 7}, [7, 9]),
    ],
)
def test_saves_come_each_epoch_or_period_and_when_one_is_to_be_kept(rules, expected):
    rules = triggers(checkpoint=rules)
    assert (
        steps_where(lambda *moment: rules.should_save(*moment, PauseOrSaveRequests())) == expected
    )
    assert rules.should_save(at(1), False, PauseOrSaveRequests(save=True))


def test_between_periodic_saves_an_evaluation_is_saved_only_if_it_is_among_the_best():
    def saved(score, **rules):
        return triggers(checkpoint=rules).should_save(
            at(3, {2: 1.0, 3: score}), False, PauseOrSaveRequests()
        )

    assert saved(2.0) and saved(0.5, every_steps=9) and saved(2.0, every_steps=9, keep_best=2)
    assert not saved(2.0, every_steps=9) and not saved(None, every_steps=9, keep_best=2)


@pytest.mark.parametrize(
    ("sections", "progress", "reason"),
    [
        ({"train": {"epochs": 2}}, at(9), None),
        ({"train": {"epochs": 2}}, at(10), "train.epochs=2"),
        ({"train": {"epochs": 2, "max_steps": 11}}, at(10), None),
        ({"train": {"max_steps": 11}}, at(11), "train.max_steps=11"),
        ({"eval": {"target": 1}}, at(2, {2: 1.5}), None),
        ({"eval": {"target": 1}}, at(2, {2: 1.0}), "eval.target=1"),
        ({"eval": {"target": 1, "metric": "accuracy"}}, at(2, {2: 1.5}), "eval.target=1"),
        ({"eval": {"patience": 2}}, at(3, {1: 2.0, 2: 1.0, 3: 1.0}), None),
        ({"eval": {"patience": 2}}, at(3, {1: 1.0, 2: 1.0, 3: None}), "eval.patience=2"),
    ],
)
def test_a_run_finishes_at_its_length_its_target_or_the_end_of_patience(sections, progress, reason):
    assert triggers(**sections).why_finished(progress) == reason


def test_an_interruption_is_named_before_a_planned_pause():
    rules = triggers(train={"stop_after": 3})
    asked = [PauseOrSaveRequests(**{name: True}) for name in PauseOrSaveRequests._fields]
    reasons = ["a signal", "hvdtrain stop", "train.max_minutes", "train.stop_after=3"]
    assert [rules.why_paused(at(3), each) for each in asked] == reasons
    assert rules.why_paused(at(2), PauseOrSaveRequests()) is None


def test_the_save_period_starts_again_at_each_save_and_the_time_limit_does_not(
    monkeypatch, tmp_path
):
    minutes = [7]
    monkeypatch.setattr(requests, "monotonic", lambda: 60 * minutes[0])
    poller = requests.RequestPoller(Signals(), tmp_path / "stop", 30, save_every_minutes=10)
    poller.start()

    def after(more):
        minutes[0] += more
        return poller.poll()

    assert [after(9), after(1)] == [PauseOrSaveRequests(), PauseOrSaveRequests(save=True)]
    poller.note_saved()
    assert after(9) == PauseOrSaveRequests()
    (tmp_path / "stop").touch()
    assert after(11) == PauseOrSaveRequests(stop_command=True, time_limit=True, save=True)
