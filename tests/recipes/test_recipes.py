"""The full-size recipes' settings."""

import pytest

from hvdtrain.cli.arguments import load_config
from hvdtrain.config.sources import Sources
from hvdtrain.training.optim.lr_schedule import LrSchedule

IMAGENET, WMT = 1_281_167, 3_497_728


def rate(experiment, ranks, examples, *overrides, per_microbatch=None):
    config = load_config(Sources(), [f"experiment={experiment}", "data.root=/data", *overrides])
    microbatches = round(examples / (per_microbatch or config.batch.size))
    return LrSchedule.of(config, ranks, examples, microbatches)


def rate_at(rate, step):
    microbatches = step * rate.per_step
    return rate.optim.lr * rate.factor(step, microbatches * rate.batch.size, microbatches)


@pytest.mark.parametrize(
    ("experiment", "on_8", "on_24"),
    [("imagenet_resnet34", 0.1, 0.3), ("imagenet_resnet50", 0.1, 0.3), ("gnmt", 2e-3, 3.464e-3)],
)
def test_peak_rates_are_the_documented_ones(experiment, on_8, on_24):
    peaks = [(r := rate(experiment, ranks, WMT)).optim.lr * r.peak_factor for ranks in (8, 24)]
    assert peaks == pytest.approx([on_8, on_24], rel=1e-3)


def test_imagenet_warms_up_for_five_epochs_and_drops_at_30_60_and_80():
    recipe = rate("imagenet_resnet50", 24, IMAGENET)
    expected = {0: 0.1, 2.5: 0.2, 5.01: 0.3, 29.99: 0.3, 30.01: 0.03, 60.01: 0.003, 80.01: 0.0003}
    rates = {epoch: rate_at(recipe, int(epoch * IMAGENET / 768)) for epoch in expected}
    assert rates == pytest.approx(expected, rel=1e-3)
    config = load_config(Sources(), ["experiment=imagenet_resnet50", "data.root=/data"])
    assert config.model["depth"] == 50


def test_gnmt_follows_mlperfs_schedule():
    recipe = rate("gnmt", 8, WMT, "optim.lr=1e-3", "train.max_steps=10000")
    expected = {1: 1.023e-5, 11: 1.288e-5, 21: 1.622e-5, 200: 1e-3, 6659: 1e-3, 6660: 5e-4}
    expected |= {7495: 2.5e-4, 8330: 1.25e-4, 9999: 6.25e-5}
    assert {step: rate_at(recipe, step) for step in expected} == pytest.approx(expected, rel=1e-3)


def test_gnmt_batched_by_tokens_still_scales_by_sentences():
    recipe = rate("gnmt", 8, WMT, "batch.size=null", "batch.max_tokens=3500", per_microbatch=64)
    assert recipe.peak_factor == pytest.approx(0.5**0.5)


@pytest.mark.parametrize(
    ("name", "per_microbatch", "on_24"),
    [("grapheme", 52, 1.225e-3), ("wpm", 52, 1.225e-3), ("mmi", 31, 4.899e-3)],
)
def test_speech_peak_rates_are_the_documented_ones(name, per_microbatch, on_24):
    recipe = rate(f"librispeech_{name}", 24, 281_241, per_microbatch=per_microbatch)
    assert recipe.optim.lr * recipe.peak_factor == pytest.approx(on_24, rel=1e-3)


def test_listen_attend_and_spell_follows_lingvos_schedule():
    recipe = rate("librispeech_grapheme", 1, 281_241, per_microbatch=48)
    expected = {0: 1, 50_000: 1, 150_000: 0.5, 250_000: 0.25, 850_000: 0.01}
    assert {s: recipe.factor(s, 48 * s, s) for s in expected} == pytest.approx(expected)
