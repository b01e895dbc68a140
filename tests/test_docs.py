"""The manual's links lead somewhere, and the keys that it names exist."""

import re

import pytest
from harness import TESTS

from hvdtrain.config.reference import keys

PAGES = [TESTS.parent / "README.md", *sorted(TESTS.parent.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_are_real(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor
    # The last three are of a hook's run.
    known = [*(key for key, _, _ in keys()), "run.optimizer", "run.optimizers", "run.task"]
    sections = {key.partition(".")[0] for key in known if "." in key} - {"optim"}
    for name in re.findall(rf"[`']((?:{'|'.join(sections)})\.[a-z_.]*[a-z_])", text):
        is_file = name.endswith((".json", ".log", ".gz", ".md", ".py"))
        assert is_file or any(f"{name}.".startswith(f"{key}.") for key in known), name
