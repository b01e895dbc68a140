"""The HTML report, in a real browser."""

import base64
import json
import re
import shutil

import numpy as np
import pytest
from harness import hvdtrain, toy, train

from hvdtrain.launch.command import literal
from hvdtrain.monitor.report.history import read_history

HTML = "<img src=x onerror=\"document.title='run'\"><b>$x^$ &amp; {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    settings = toy("pictures", "model._target_=toys.Echo", "train.epochs=8", "log.every_steps=1")
    train(folder / "plain", *settings, "model.text=plain", "train.stop_after=5")
    train(folder / "plain", *settings, "model.text=plain", "batch.per_step=2", ranks=2)
    train(folder / "other", *settings, literal("model.text", HTML), "optim.lr=0.01")
    return folder / "plain", (folder / "other").rename(folder / HTML)


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.mark.launches
def test_two_runs_show_side_by_side_and_their_html_stays_text(runs, browser, tmp_path):
    assert hvdtrain("report", *runs, cwd=tmp_path).status == 0
    for width in (1280, 420):
        browser.set_window_size(width, 900)
        browser.get((tmp_path / "report.html").as_uri())
        assert browser.execute_script(
            "const e = document.documentElement; return e.scrollWidth <= e.clientWidth"
        )
    assert browser.title == f"hvdtrain: plain, {HTML}" and not browser.find_elements(
        "tag name", "b"
    )
    differences = browser.find_element("class name", "differences").text
    assert (
        f"model.text plain {HTML}" in differences
        and "optim.lr" in differences
        and "seed" not in differences
    )
    images = browser.find_elements("tag name", "img")
    assert all(image.get_property("naturalWidth") > 100 for image in images)
    shown = {image.get_attribute("alt") for image in images}
    wanted = ("loss", "accuracy", "learning rate", "examples per second")
    assert {"Time by rank and phase", *(f"{name} by step" for name in wanted)} < shown
    assert re.search(r"resumed step 5 .* 2 ranks", browser.find_element("tag name", "body").text)
    assert not browser.get_log("browser")  # a request for anything outside the file would show


@pytest.mark.slow
def test_a_million_steps_on_24_ranks_make_a_small_page_that_keeps_a_spike(runs, tmp_path):
    folder = shutil.copytree(runs[0], tmp_path / "long")
    losses = 2 / np.arange(1, 10**6 + 1) ** 0.1 + np.random.default_rng(0).uniform(0, 0.1, 10**6)
    losses[654_321] = 9
    with (folder / "metrics.jsonl").open("w") as file:
        rest = '"epoch": 0, "lr": 0.012345678912345, "grad_norm": 1.2345678912345, "examples": 768'
        file.writelines(
            f'{{"step": {n}, "loss": {x}, {rest}, "time": 1.7e9}}\n'
            for n, x in enumerate(losses.tolist(), 1)
        )
        file.write('{"step": 1000001, "lo')
    summary = json.loads((folder / "summary.json").read_text())
    summary["timing"]["ranks"] *= 12
    (folder / "summary.json").write_text(json.dumps(summary))
    result = hvdtrain("report", folder)
    page = (folder / "report.html").read_text()
    print(f"{len(page):,} bytes in {result.seconds:.1f} s")
    assert len(page) < 5e6 and "1 left out" in page
    loss, *_, bars = (
        base64.b64decode(each).decode() for each in re.findall(r'base64,([^"]+)', page)
    )
    assert ">8</text>" in loss and "23</text>" in bars


@pytest.mark.slow
def test_history_has_every_logged_value_and_a_non_run_is_refused(runs, tmp_path):
    lines = [json.loads(line) for line in (runs[0] / "metrics.jsonl").read_text().splitlines()]
    curves = read_history(runs[0], "plain").curves
    assert curves["loss"].T.tolist() == [[x["step"], x["loss"]] for x in lines if "loss" in x]
    assert curves["val/accuracy"][1].tolist() == [x["val"]["accuracy"] for x in lines if "val" in x]
    hvdtrain("report", tmp_path).refused("not a run folder")
