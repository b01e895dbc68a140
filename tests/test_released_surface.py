"""All that a user of the release could rely on is still there. More may be added."""

import subprocess
import sys

import hydra
import pytest
from harness import TESTS, Run, hvdtrain
from released import surface
from released.record import assert_kept, recorded

import hvdtrain as library

SURFACE, CONFIGS = recorded("surface"), recorded("configs")


def test_the_public_names_keep_their_methods_and_arguments():
    assert_kept(SURFACE["api"], surface.api())


@pytest.mark.slow
def test_the_classes_in_the_docs_and_configs_keep_their_arguments_and_defaults():
    found = {name: surface.signature(surface.locate(name)) for name in SURFACE["documented"]}
    assert_kept(SURFACE["documented"], found)


def test_every_command_keeps_its_flags():
    found = {command: surface.flags(hvdtrain, command) for command in SURFACE["flags"]}
    assert_kept(SURFACE["flags"], found)


def assert_composed_as_released(cases):
    expected = {case: CONFIGS["shared"] | values for case, values in cases.items()}
    assert_kept(expected, {case: surface.config(hvdtrain, case.split()) for case in cases})


def test_every_key_keeps_its_default():
    assert_composed_as_released(CONFIGS["default"])


@pytest.mark.slow
def test_every_shipped_config_gives_the_same_values():
    assert_composed_as_released(CONFIGS["options"])


def test_odd_spellings_and_every_choice_are_read_as_before():
    # Two wrong results of the release: a name stays as typed, and a warm-up asked for rises.
    corrected = {"train.init_from=1e3": {"train.init_from": "1e3"}}
    corrected["schedule.warmup=1"] = {"schedule.warmup_from": 0.001}
    cases = {
        case: values | {k: v for word in case.split() for k, v in corrected.get(word, {}).items()}
        for case, values in CONFIGS["odd"].items()
    }
    assert_composed_as_released(cases)


def test_hooks_see_the_same_events_in_the_same_order_across_a_resume(tmp_path):
    assert_kept(SURFACE["seen_by_hooks"], surface.seen_by_hooks(hvdtrain, tmp_path), 1e-4)


@pytest.mark.slow
def test_writers_see_the_same_calls_and_names_across_a_resume(tmp_path):
    assert_kept(SURFACE["seen_by_writers"], surface.seen_by_writers(hvdtrain, tmp_path))


def test_a_run_and_the_commands_keep_their_files_and_json_fields(tmp_path):
    assert_kept(SURFACE["json_of_a_run"], surface.json_of_a_run(hvdtrain, tmp_path))


def test_a_failure_keeps_its_exit_status_and_json_fields(tmp_path):
    assert_kept(SURFACE["json_of_a_failure"], surface.json_of_a_failure(hvdtrain, tmp_path))


@pytest.mark.launches
def test_doctor_keeps_its_json_fields(tmp_path):
    assert_kept(SURFACE["json_of_doctor"], surface.json_of_doctor(hvdtrain, tmp_path))


def test_train_takes_a_config_from_the_users_hydra_and_leaves_that_usable(tmp_path):
    with hydra.initialize(version_base=None, config_path="released"):
        config = hydra.compose("own_hydra", [f"folder='{tmp_path}'"])
        summary = library.train(config.trainer, ["optim.lr=0.5"])
        assert hydra.compose("own_hydra", ["steps=9"]).trainer.train.max_steps == 9
    assert (summary["status"], summary["step"]) == ("finished", 2)
    optim = Run(tmp_path).config.optim
    assert (optim._target_, optim.lr) == ("torch.optim.AdamW", 0.5)


@pytest.mark.launches
def test_train_works_in_each_job_of_the_users_hydra_sweep(tmp_path):
    script = [sys.executable, "-m", "released.own_hydra", "--multirun", "steps=1,3"]
    words = [*script, f"hydra.sweep.dir='{tmp_path}'"]
    done = subprocess.run(words, cwd=TESTS, capture_output=True, text=True, timeout=120)
    results = [line for line in done.stdout.splitlines() if line.startswith("Result:")]
    assert results == ["Result: 0 1 9", "Result: 1 3 9"], done.stdout + done.stderr
    assert [Run(tmp_path / f"{job}/run").summary["step"] for job in (0, 1)] == [1, 3]
