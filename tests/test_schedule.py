import dataclasses

import pytest
import torch
from toys import ConvNet

from hvdtrain import UsageError
from hvdtrain.cli.arguments import load_config
from hvdtrain.config.schema import SYNC_METHODS, ScheduleConfig
from hvdtrain.config.sources import Sources
from hvdtrain.training.optim.lr_schedule import SHAPES, LrSchedule
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel import fixed_point
from hvdtrain.training.parallel.wire import WIRES


def schedule(*overrides, ranks=4):
    config = load_config(Sources(), ["batch.size=10", "train.epochs=10", *overrides])
    return LrSchedule.of(config, config.batch.microbatches_per_step(ranks), 4000, 400)


def at(schedule, share):
    """Return the factor after this share of the run's 4,000 microbatches."""
    microbatches = round(4000 * share)
    return schedule.factor(microbatches // schedule.per_step, microbatches * 10, microbatches)


@pytest.mark.parametrize(
    ("overrides", "peak"),
    [
        ([], 4),
        (["optim=adam"], 2),
        (["optim=adamw", "optim.scaling=linear"], 4),
        (["optim.scaling=none"], 1),
        (["batch.per_rank=2"], 8),
        (["batch.total=160", "optim.reference_batch=320"], 0.5),
    ],
)
def test_peak_follows_the_global_batch(overrides, peak):
    assert schedule(*overrides).peak_factor == peak


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["schedule.shape=constant"], {0: 1, 0.05: 2.5, 0.1: 4, 0.99: 4}),
        (["schedule.shape=cosine"], {0.1: 4, 0.55: 2, 1: 0}),
        (["schedule.shape=step"], {0.49: 4, 0.5: 0.4, 0.75: 0.04}),
        (["schedule.shape=exponential"], {0.1: 4, 0.55: 0.4, 1: 0.04}),
        (["schedule.warmup_epochs=2", "schedule.warmup_from=0"], {0: 0, 0.1: 2, 0.2: 4, 0.6: 2}),
        (["schedule.warmup_steps=800", "schedule.warmup_from=null"], {0.1: 2.5, 0.2: 4, 0.6: 2}),
        (["schedule.warmup_steps=800"], {0: 0.004, 0.1: 2.002, 0.2: 4, 0.6: 2}),
        (["schedule.warmup=0.1", "optim.scaling=none"], {0: 0.001, 0.1: 1}),
        (["schedule.shape=linear", "schedule.final=0.5"], {0.1: 4, 0.55: 3, 1: 2}),
        (["schedule.shape=wsd"], {0.05: 2.5, 0.1: 4, 0.8: 4, 0.9: 2, 1: 0}),
        (["train.max_steps=500", "schedule.warmup=0"], {0: 4, 0.25: 2, 0.5: 0}),
    ],
)
def test_schedule_has_its_shape(overrides, expected):
    assert {share: at(schedule(*overrides), share) for share in expected} == pytest.approx(expected)


def test_every_choice_of_shape_and_sync_has_its_code():
    (shape,) = (each for each in dataclasses.fields(ScheduleConfig) if each.name == "shape")
    assert set(shape.metadata["choices"]) == set(SHAPES) and set(SYNC_METHODS) == {
        *WIRES,
        "powersgd",
        "local",
    }


def test_norms_and_biases_can_escape_weight_decay():
    overrides = ["optim.weight_decay=0.5", "optim.decay_norms_and_biases=false", "optim.lr=1"]
    model = ConvNet()
    before = [parameter.detach().clone() for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    lr_schedule = schedule(*overrides)
    ScheduledOptimizer(model, load_config(Sources(), overrides), lr_schedule, 1).step()
    for old, new in zip(before, model.parameters(), strict=True):
        torch.testing.assert_close(new, old / 2 if old.dim() > 1 else old)


@pytest.mark.parametrize(
    ("value", "fits"), [(-1e7, True), (1e8, False), (torch.nan, False), (-torch.inf, False)]
)
def test_values_that_would_wrap_round_in_whole_numbers_are_flagged(value, fits):
    out = torch.empty(2, dtype=torch.int64)
    assert bool(fixed_point.to_fixed(torch.tensor([1.5, value]), out, microbatches=4)) != fits
    assert out[0] == 3 * 2**35


def test_one_override_turns_a_torch_scheduler_off(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "schedule: {_target_: torch.optim.lr_scheduler.StepLR, step_size: 3, interval: epoch}"
    )
    sources, words = Sources([str(tmp_path)]), ["experiment=mine", "schedule.shape=constant"]
    with pytest.raises(UsageError, match=r"only with schedule\._target_=null"):
        load_config(sources, words)
    config = load_config(sources, [*words, "schedule._target_=null"])
    assert config.schedule == ScheduleConfig(shape="constant")
