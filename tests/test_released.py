"""What a release wrote opens in every later one. Add a folder for each new format; change none."""

import json
import shutil

import pytest
import torch
from harness import TESTS, Run, hvdtrain, train
from released import samples, surface
from released.record import RELEASE, assert_kept, output, recorded
from safetensors.torch import load_file

FORMAT_1 = TESTS / "released"
ANSWERS = recorded("samples")
TOLERANCE = 1e-5


def case(name, three_ranks=False):
    slow = three_ranks or samples.SAMPLES[name].corpus is not samples.corpora.none
    return pytest.param(name, marks=[pytest.mark.slow] * slow)


ALONE = [case(name) for name in samples.SAMPLES]
RESUMED = [case(name, bool(sample.resumed_on)) for name, sample in samples.SAMPLES.items()]
EXPORTED = [case(name) for name, sample in samples.SAMPLES.items() if sample.exported]


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))


def exported(source, folder):
    output(hvdtrain, "export", source, folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", ALONE)
def test_a_paused_run_loads_exactly_from_its_own_config(tmp_path, name):
    stored = Run(RELEASE / name / "run")
    copy = shutil.copytree(stored.path, tmp_path / "run")
    # So that the hash can only come from the weights that were loaded.
    (copy / "summary.json").unlink()
    run = train(copy, "--config-path", copy, *samples.SAMPLES[name].corpus(tmp_path)[0])
    assert (run.summary["step"], run.sha) == (samples.SAMPLES[name].step, stored.sha)
    assert run.lines == stored.lines


@pytest.mark.parametrize("name", RESUMED)
def test_a_paused_run_takes_the_releases_next_five_steps(tmp_path, name):
    found = samples.next_steps(hvdtrain, tmp_path, RELEASE, name)
    assert_kept(ANSWERS["next_steps"][name], found, TOLERANCE)


@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_gives_the_releases_scores_and_predictions(tmp_path, name):
    found = samples.results(hvdtrain, tmp_path, RELEASE, name)
    assert_kept(ANSWERS["results"][name], found, TOLERANCE)


@pytest.mark.parametrize("source", ["run", "export"])
@pytest.mark.parametrize("name", EXPORTED)
def test_exporting_gives_the_releases_tensors_and_files(tmp_path, name, source):
    old, new = RELEASE / name / "export", tmp_path / "export"
    weights = exported(RELEASE / name / source, new)
    torch.testing.assert_close(weights, load_file(old / "model.safetensors"), rtol=0, atol=0)
    for file in old.iterdir():
        assert (new / file.name).exists()
        if file.suffix in (".txt", ".model"):
            assert (new / file.name).read_bytes() == file.read_bytes()


def test_the_flags_that_choose_weights_choose_the_same(tmp_path):
    assert_kept(ANSWERS["choices"], samples.choices(hvdtrain, tmp_path, RELEASE), TOLERANCE)


def test_a_run_a_checkpoint_and_an_export_start_a_new_run(tmp_path):
    found = samples.first_losses(hvdtrain, tmp_path, RELEASE)
    assert_kept(ANSWERS["first_losses"], found, TOLERANCE)


def test_status_says_of_a_paused_run_what_the_release_said(tmp_path):
    found = surface.status_of_a_sample(hvdtrain, tmp_path, RELEASE)
    assert_kept(ANSWERS["status"], found, TOLERANCE)


@pytest.mark.slow
def test_paused_runs_can_be_reported(tmp_path):
    runs = [
        shutil.copytree(RELEASE / n / "run", tmp_path / f"old-{n}") for n in ("ring", "average")
    ]
    output(hvdtrain, "report", *runs, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<figure" in page and all(run.name in page for run in runs)


def test_plan_predicts_from_a_paused_runs_timings():
    run = RELEASE / "ring/run"
    arguments = ["--config-path", run, "--measured", run, "--link", "1Gbit", "--json"]
    assert json.loads(output(hvdtrain, "plan", *arguments))["predictions"][0]["seconds"] > 0


def draws_the_curves_masks():
    """A seed gives other dropout masks on torch 2.6 than on 2.13, and without MKL, as on ARM."""
    mask = torch.empty(16).bernoulli_(0.5, generator=torch.Generator().manual_seed(0))
    return mask.nonzero().flatten().tolist() == [2, 6, 7, 9, 10, 11, 12, 14, 15]


def with_dropout(name):
    reason = "this torch draws other dropout masks than the one that made the curve"
    return pytest.param(name, marks=pytest.mark.skipif(not draws_the_curves_masks(), reason=reason))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["default", with_dropout("gnmt_small"), "las_small", with_dropout("mmi_small")]
)
def test_a_recipe_follows_the_releases_loss_curve(tmp_path, name):
    curves = recorded("curves")[name], samples.curve(hvdtrain, tmp_path, name)
    # Rounding can tip a ReLU, which moves the gradient far more than the loss.
    tolerances = {"epoch": 0, "examples": 0, "lr": 1e-9, "loss": 5e-4, "grad_norm": 2e-2}
    for key, tolerance in tolerances.items():
        old, new = ({key: [line[key] for line in lines]} for lines in curves)
        assert_kept(old, new, tolerance)


@pytest.mark.slow
def test_a_run_of_format_1_resumes_as_if_unbroken_and_can_be_shown(tmp_path):
    old = Run(shutil.copytree(FORMAT_1 / "run-1", tmp_path / "old"))
    assert ": paused" in hvdtrain("status", old.path).stdout
    assert hvdtrain("report", old.path).status == 0
    settings = ["--config-path", FORMAT_1 / "run-1", "train.stop_after=null"]
    assert "resumes after step 3" in train(old.path, *settings).result.stdout
    torch.testing.assert_close(old.weights, train(tmp_path / "new", *settings).weights)
    assert [line["step"] for line in old.steps] == [1, 2, 3, 4, 5, 6]


def test_an_export_of_format_1_holds_its_runs_average(tmp_path):
    export, run = (exported(FORMAT_1 / name, tmp_path / name) for name in ("export-1", "run-1"))
    assert export["centre"].equal(run["centre"])
    assert not export["centre"].equal(Run(FORMAT_1 / "run-1").weights["centre"])
    assert json.loads((tmp_path / "export-1/export.json").read_text())["steps"] == [3]
