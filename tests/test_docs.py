"""The manual's links lead somewhere, its keys exist, and its defaults are those that a run uses."""

import json
import re

import pytest
import yaml
from harness import TESTS, hvdtrain, toy, train
from omegaconf import OmegaConf

from hvdtrain.cli import COMMANDS
from hvdtrain.config.reference import keys

ROOT = TESTS.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


@each_page
def test_no_placeholder_is_left(page):
    assert not re.findall(r"(?m)^[A-Z]+$", text_of(page))


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", text_of(target).lower())
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor


def test_the_readme_lists_every_page():
    index = text_of("README.md").partition("## Manual")[2]
    assert [p.name for p in PAGES if f"({p.relative_to(ROOT)})" not in index] == ["README.md"]


@each_page
def test_keys_and_commands_exist(page):
    text, known = text_of(page), [key for key, _, _ in keys()]
    sections = "|".join({key.partition(".")[0] for key in known if "." in key} - {"optim"})
    of_a_hook = ("optimizer", "optimizers", "task", "folder", "step", "log_text", "log_image")
    known += [f"run.{name}" for name in of_a_hook]
    named = re.findall(rf"[`']((?:{sections})\.[a-z_.]*[a-z_])", text)
    for name in named + re.findall(rf" ((?:{sections})\.[a-z_.]+)=", text):
        is_file = re.search(r"\.(jsonl?|log|gz|md|py|csv|txt|en|de|tsv)$", name)
        assert is_file or any(f"{name}.".startswith(f"{key}.") for key in known), name
    for command in re.findall(r"(?m)(?:`|^    |^\$ )hvdtrain ([a-z]+)\b", text):
        assert command in COMMANDS


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    """A run that sets nothing but its model and data."""
    folder = tmp_path_factory.mktemp("plain")
    return train(folder, *toy("pictures"), "cluster.threads=null", ranks=2)


def test_the_table_of_keys_has_the_defaults_of_a_real_run(plain_run):
    config, rows = OmegaConf.to_container(plain_run.config), []
    config.update(model={}, data={})
    config["run"]["dir"] = None
    for key, _, meaning in keys():
        value = config
        for part in key.split("."):
            value = value[part]
        shown = value if isinstance(value, str) else json.dumps(value)
        rows.append(f"| `{key}` | `{shown}` | {meaning} |")
    table = text_of("docs/configuration.md").partition("## Every key")[2].splitlines()
    assert [line for line in table if line.startswith("| `")] == rows


def test_unset_keys_act_as_the_manual_says(plain_run):
    lines, screen = plain_run.lines, plain_run.result.stdout
    assert "64 examples (2 microbatches of 32" in screen and "0 loader workers" in screen
    last, per_epoch = plain_run.summary["step"], plain_run.summary["step"] // 30
    ends = list(range(per_epoch, last + 1, per_epoch))
    assert [line["step"] for line in lines if "val" in line] == ends and len(ends) == 30
    assert {line["step"] for line in plain_run.steps} >= set(range(10, last, 10))
    kept = {int(path.name.removeprefix("step-")) for path in plain_run.checkpoints}
    assert kept == {*ends[-3:], plain_run.summary["best"]["step"]}
    rates = [line["lr"] for line in plain_run.steps]
    assert rates[0] == pytest.approx(0.04) and rates[-1] < 0.001
    assert max(rates) == pytest.approx(2 * 0.04, rel=0.05)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("sgd", "`sgd` (learning rate {lr}, momentum {momentum})"),
        ("adam", "`adam` ({lr})"),
        ("adamw", "({lr}, weight decay {weight_decay})"),
        ("muon", "({lr}, weight decay {weight_decay})"),
    ],
)
def test_the_optimizers_defaults_are_the_documented_ones(name, words):
    config = yaml.safe_load(hvdtrain(f"optim={name}", "--cfg", "job").stdout)
    assert words.format(**config["optim"]) in text_of("docs/configuration.md")


@each_page
def test_other_tables_give_the_same_defaults(page):
    defaults = {key: default for key, default, _ in keys()}
    if page.name != "configuration.md":
        for key, shown in re.findall(r"(?m)^\| `([a-z_.]+)` \| `?([\d.]+)`? \|", text_of(page)):
            assert defaults.get(key, float(shown)) == float(shown), key
