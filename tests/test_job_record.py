"""Each job's record of its code, packages, config and environment."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import Run, hvdtrain, toy, train

from hvdtrain.monitor import git

SHORT = toy("pictures", "train.max_steps=2", "data.val=null")

EDITING = """
import hvdtrain, time
class Edit(hvdtrain.Hook):
    def on_end(self, run, summary):
        while not any('"changed"' in f.read_text() for f in run.folder.glob("jobs/*/git.json")):
            time.sleep(0.05)
        with open(__file__, "a") as file:
            file.write("#")
"""


def run_git(folder, *words):
    who = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    done = subprocess.run(["git", "-C", folder, *who, *words], capture_output=True, check=True)
    return done.stdout.decode().strip()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A repository with the user's model in it, and no commit yet."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    (folder := tmp_path / "my project").mkdir()
    run_git(folder, "init", "-b", "trunk")
    (folder / "versioned.py").write_text("import toys\nclass Net(toys.ConvNet): pass\n")
    (folder / ".gitignore").write_text("__pycache__\nprivate.py\n")
    monkeypatch.syspath_prepend(folder)
    yield folder
    sys.modules.pop("versioned", None)


def commit(folder):
    run_git(folder, "add", ".")
    run_git(folder, "commit", "-m", "Save")
    return run_git(folder, "rev-parse", "HEAD")


def record(run, job, name="git.json"):
    text = (run.path / f"jobs/job-{job:04d}" / name).read_text()
    return json.loads(text) if name.endswith(".json") else text


@pytest.mark.slow
def test_each_job_keeps_its_own_record_and_the_report_names_the_commits(project, tmp_path):
    settings, first = [*SHORT, "model._target_=versioned.Net"], commit(project)
    run_git(project, "remote", "add", "origin", "https://me:hunter2@example.invalid/me/net.git")
    train(tmp_path / "run", *settings, "train.stop_after=1")
    (project / "helper.py").write_text("GAIN = 2\n")
    run = train(tmp_path / "run", *settings)
    before, after = record(run, 1), record(run, 2)
    assert (before["commit"], before["branch"], before["changed"]) == (first, "trunk", False)
    assert before["remote"] == "https://example.invalid/me/net.git"
    assert after["changed"] and "+GAIN = 2" in record(run, 2, "changes.patch")
    assert "stop_after: 1" in record(run, 1, "config.yaml")
    assert record(run, 2, "config.yaml") == (run.path / "config.yaml").read_text()
    assert record(run, 1, "environment.json")["command"]
    assert f"\npytest=={pytest.__version__}\n" in record(run, 1, "packages.txt")
    assert f"{first[:12]} on trunk, with uncommitted" in hvdtrain("status", run.path).stdout
    assert hvdtrain("report", run.path).status == 0
    said = f"from job 1: {first[:12]} on trunk\nfrom job 2: {first[:12]} on trunk, with uncommitted"
    assert said in (run.path / "report.html").read_text()


def test_a_sweep_records_the_code_that_it_imported(project, tmp_path):
    with open(project / "versioned.py", "a") as file:
        file.write(EDITING)
    commit(project)
    words = [*SHORT, "hooks.edit._target_=versioned.Edit", f"run.dir={tmp_path}/runs"]
    assert hvdtrain("-m", *words, "model._target_=versioned.Net", "seed=1,2").status == 0
    assert run_git(project, "status", "--short") == "M versioned.py"
    assert record(Run(tmp_path / "runs/1"), 1)["changed"] is False


def test_the_patch_applies_and_names_what_it_leaves_out(project, tmp_path):
    for name in ("weights.bin", "big.txt", "gone.txt"):
        (project / name).write_text("old\n")
    (project / "same.txt").write_text("line\n" * 300_000)
    head, clone = commit(project), tmp_path / "clone"
    run_git(tmp_path, "clone", project, clone)
    # Were any of these heeded, the patch would be empty or would not apply.
    (project / ".git/info/attributes").write_text("* diff=mine\n")
    for key in ("diff.external", "diff.mine.textconv", "diff.mine.command", "diff.noprefix"):
        run_git(project, "config", key, "true")
    run_git(project, "config", "color.ui", "always")
    (project / "weights.bin").write_bytes(b"\0\1")
    (project / "big.txt").write_text("line\n" * 300_000)
    (project / "gone.txt").unlink()
    for name in ("versioned.py", "-néw one.py", "private.py", "notes.csv"):
        (project / name).write_text("changed")
    os.utime(project / "same.txt", (1, 1))
    index = (project / ".git/index").read_bytes()
    patch, facts = git.changes(str(project), head)
    assert facts["left_out"] == ["big.txt", "weights.bin"]
    assert (project / ".git/index").read_bytes() == index
    (tmp_path / "patch").write_bytes(patch)
    run_git(clone, "apply", tmp_path / "patch")
    changed = {file.name for file in clone.glob("[!.]*") if file.read_text() == "changed"}
    assert changed == {"versioned.py", "-néw one.py"} and not (clone / "gone.txt").exists()


def test_a_repository_with_no_commit_has_all_its_code_in_the_patch(project, tmp_path):
    facts = git.describe([str(tmp_path), str(project)])
    assert (facts["commit"], facts["branch"], facts["remote"]) == (None, "trunk", None)
    run_git(project, "add", ".gitignore")
    for name in ("conf/experiment/new.yaml", "speech/conf/top.yaml", "runs/a/config.yaml"):
        (project / name).parent.mkdir(parents=True)
        (project / name).write_text("seed: 1\n")
    patch, _ = git.changes(facts["root"], None)
    assert b"new.yaml" in patch and b"top.yaml" in patch and b"runs/a" not in patch
    assert b"+private.py" in patch and b"+import toys" in patch
    with pytest.raises(git.GitError, match="not a git repository"):
        git.describe([str(tmp_path)])


def test_a_job_without_git_says_so_in_its_record_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    run = train(tmp_path / "run", *SHORT)
    assert record(run, 1) == {"commit": None, "problem": "git is not installed"}
    assert "git" not in run.result.stderr


def test_the_patch_can_be_switched_off_and_an_older_folders_job_is_kept(project, tmp_path):
    settings = [*SHORT, "model._target_=versioned.Net", "log.diff=false"]
    train(tmp_path / "run", *settings, "train.stop_after=1")
    shutil.rmtree(tmp_path / "run/jobs")
    run = train(tmp_path / "run", *settings)
    assert record(run, 2)["changed"] and not list(run.path.glob("jobs/*/changes.patch"))
    assert "stop_after: 1" in record(run, 1, "config.yaml")


def test_a_packages_url_is_recorded_without_its_token(tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n\nName: other")
    origin = {
        "url": "https://TOKEN@example.invalid/mine?key=TOKEN",
        "vcs_info": {"commit_id": "ab"},
    }
    (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    packages = record(train(tmp_path / "run", *SHORT), 1, "packages.txt")
    assert "\nmine==1  # from https://example.invalid/mine@ab\n" in packages


@pytest.mark.parametrize("user", ["", "TOKEN@", "me:p@ss@", "me:pa/ss@"])
def test_no_form_of_credentials_stays_in_a_url(user):
    assert git.without_credentials(f"ssh://{user}host:22/a.git") == "ssh://host:22/a.git"
