"""The commands of the README and the tutorial run as written, and print what those show."""

import os
import shutil
import subprocess

import manual
import pytest
from harness import BIN, Result, Run
from manual import ROOT, File, Reader

from hvdtrain.distributed.watchdog.heartbeat import Heartbeat, silent

pytestmark = [pytest.mark.launches, pytest.mark.timeout(900)]


@pytest.fixture
def clone(tmp_path):
    """The tracked files alone, with this checkout's .venv. `.ci/run` starts without one."""
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode or subprocess.run(["make", "--question", "install"], cwd=ROOT).returncode:
        pytest.skip("needs a git checkout in which `make install` has nothing left to do")
    for name in filter(None, listed.stdout.split("\0")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, tmp_path / name)
    # Make must not find the copy newer than the .venv, and install it there.
    for folder in ROOT.glob("hvdtrain/install/patches/*"):
        shutil.copystat(folder, tmp_path / folder.relative_to(ROOT))
    (tmp_path / ".venv").symlink_to(ROOT / ".venv")
    assert subprocess.run(["make", "--question", "install"], cwd=tmp_path).returncode == 0
    return tmp_path


def test_the_readmes_first_screen_runs_in_a_fresh_clone(clone):
    *commands, last = manual.steps("README.md")
    assert last.line.startswith("make test ")  # which is what runs this test
    path = os.pathsep.join(each for each in os.get_exec_path() if each != str(BIN))
    Reader(clone, {"PATH": path, "PYTHONPATH": str(clone)}).follow(commands)
    assert (clone / "runs/first/report.html").exists()


def test_the_tutorial_runs_in_an_empty_folder(tmp_path):
    Reader(tmp_path).follow(manual.TUTORIAL_ON_ONE_HOST)
    folder = tmp_path / "tutorial"
    assert Run(folder / "runs/a").summary["val"]["accuracy"] > 0.95
    assert len((folder / "labels.txt").read_text().splitlines()) == 200
    (overfitted,) = (path for path in folder.glob("runs/*") if path.name not in ("a", "demo"))
    assert Run(overfitted).steps[-1]["loss"] < 0.05


def test_the_example_of_an_exact_run_gives_identical_files(tmp_path):
    Reader(tmp_path).follow(manual.steps("docs/same-result.md"))
    assert Run(tmp_path / "runs/two").summary["world_size"] == 2


def test_the_plain_example_is_the_tutorials_project():
    files = [step for step in manual.TUTORIAL_ON_ONE_HOST if isinstance(step, File)]
    assert len(files) == 4
    for file in files:
        assert (ROOT / "examples/plain" / file.name).read_text().endswith(file.text)


@pytest.mark.parametrize("phase", ["", "the forward pass", "saving"])
def test_the_tutorials_report_of_a_lost_host_holds_in_any_phase(phase):
    lines = (manual.ROOT / "docs/tutorial.md").read_text().splitlines()
    shown = manual.Command("launch", [line for line in lines if "went silent" in line])

    def check(hosts):
        report = silent([0], hosts, Heartbeat(112, phase), 46).report
        shown.check(Result(0, f"Error: {report}", "", 0), any_numbers=True)

    check(["server2", "server3"])
    with pytest.raises(AssertionError):  # with a live rank on that host, the cause is another
        check(["server2", "server2"])
