"""`train.max_examples` and `eval.max_examples` with the language models' datasets."""

import math

import pytest
from harness import train
from test_language_models import recipe  # noqa: F401


@pytest.mark.parametrize("experiment", ["sft", "dpo"])
def test_a_dry_run_uses_that_many_chats_or_pairs(tmp_path, cache, recipe, experiment):  # noqa: F811
    limits = ["train.max_examples=6", "eval.max_examples=3", "train.epochs=1", "log.every_steps=1"]
    run = train(tmp_path / "run", *recipe(experiment), *limits)
    assert sum(line["examples"] for line in run.steps) == 6 and run.summary["val"]["examples"] == 3
    if experiment == "dpo":  # the model is its own reference, if each pair has its own row
        assert run.steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
