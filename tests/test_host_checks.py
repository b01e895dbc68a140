"""The check before a launch, with a stand-in for ssh. tests/cluster/ has real hosts."""

import os
import sys
from unittest import mock

import pytest

from hvdtrain.cluster import reach
from hvdtrain.launch import horovodrun_check, remote

# Only the host `up` answers, and only on port 2222.
SSH = """#!/bin/sh
case "$*" in *"-p2222 -- up "*) exit 0;; esac
echo "Connection refused" >&2; exit 255
"""
COMMAND = ["python", "-m", "hvdtrain", "cluster.hang_timeout=7"]
GUARD = {
    "HVDTRAIN_SSH_SECONDS": "10",
    "PRTE_MCA_plm_ssh_agent": f"{sys.executable} -m hvdtrain.launch.ssh_guard",
}


@pytest.fixture(autouse=True)
def hosts(tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setattr(remote, "is_local", lambda host: False)
    with mock.patch.dict(os.environ, PATH=str(tmp_path)):
        for name in GUARD:
            os.environ.pop(name, None)
        yield


def test_the_check_program_prints_the_ssh_guards_variables_and_no_others(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["horovodrun-check", "up", "2222", *COMMAND])
    horovodrun_check.main()
    assert dict(line.split("=", 1) for line in capsys.readouterr().out.splitlines()) == GUARD


def test_the_check_program_exits_with_2_and_names_the_host_that_is_down(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["horovodrun-check", "up,down", "2222", *COMMAND])
    with pytest.raises(SystemExit, match="2"):
        horovodrun_check.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: down cannot be reached") and "ssh -p 2222 down true" in line


def test_a_horovodrun_that_the_release_built_still_gets_its_check_and_guard(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["horovodrun", *COMMAND])
    reach.require(["up"], 2222)
    assert GUARD.items() <= os.environ.items()
    with pytest.raises(SystemExit, match="2"):
        reach.require(["down"], None)
