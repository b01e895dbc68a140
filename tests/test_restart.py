"""When `launch` restarts a job, with scripted attempts in place of real ones."""

import os
import signal
import sys
from dataclasses import asdict, replace
from unittest import mock

import pytest

from hvdtrain.cli.job import Job
from hvdtrain.config.checks import to_config
from hvdtrain.distributed.watchdog.heartbeat import Failure
from hvdtrain.launch import failure_notice, host_checks
from hvdtrain.launch.attempt import Attempts
from hvdtrain.launch.failure_notice import HOST_UNREACHABLE, FailureNotice
from hvdtrain.launch.restart import Supervisor

RAISED = FailureNotice("error", 0, "start-up", 1, "a")
REFUSED = replace(RAISED, exit_status=2)
FAILURE = Failure("error", 0, "a", 5, "forward", "ValueError: broke", "Rank 0 (a) failed.")
CRASH, SUCCESS = {"status": 1}, {"status": 0, "summary": {"status": "finished"}}


class Script:
    """Plays the attempts, the hosts and the run folder. The last attempt repeats for ever."""

    def __init__(self, attempts):
        self.attempts, self.hosts, self.asked = attempts, [], []
        self.problems, self.summary = {}, {}

    def run(self, hosts, env):
        attempt = self.attempts[min(len(self.hosts), len(self.attempts) - 1)]
        self.hosts.append("".join(hosts))
        self.failure = attempt.get("notice")
        self.problems |= attempt.get("problems", {})
        self.summary = attempt.get("summary", self.summary)
        if recorded := attempt.get("recorded"):
            self.summary = {"started": len(self.hosts), "error": asdict(recorded)}
        return attempt["status"]

    def pause(self, seconds):
        pass

    def check(self, hosts, port):
        problems = {host: self.problems[host] for host in hosts if host in self.problems}
        return {host: host_checks.HostProblem(kind, "", "") for host, kind in problems.items()}


@pytest.fixture
def supervise(monkeypatch):
    def run(*attempts):
        """Return the exit status, and the hosts of each attempt."""
        script = Script(attempts)
        monkeypatch.setattr(host_checks, "find_problems", script.check)
        config = to_config({"cluster": {"hosts": ["a:1", "b:1"]}, "launch": {"max_restarts": 3}})
        supervisor = Supervisor(
            config,
            config.cluster.slots(),
            [],
            lambda slots, arguments: list(slots),
            lambda host: {"id": "run", "summary": script.summary},
            script,
        )
        return supervisor.run(), script.hosts

    return run


@pytest.mark.parametrize("how", [{"notice": RAISED}, {"recorded": FAILURE}])
def test_an_exception_that_repeats_is_restarted_once(supervise, how):
    assert supervise(CRASH | how) == (1, ["ab"] * 2)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"notice": RAISED}, {"notice": replace(RAISED, cause_digest="b")}),
        ({"recorded": FAILURE}, {"recorded": replace(FAILURE, step=6)}),
        ({"recorded": FAILURE}, {}),  # The folder still holds the first one's error.
    ],
)
def test_a_different_failure_is_restarted_again(supervise, first, second):
    assert supervise(CRASH | first, CRASH | second, SUCCESS) == (0, ["ab"] * 3)


@pytest.mark.parametrize(
    "how",
    [
        {},
        *({"notice": replace(RAISED, kind=kind)} for kind in ("died", "silent", "stuck")),
        {"notice": REFUSED},
        {"recorded": replace(FAILURE, kind="silent")},
        {"recorded": replace(FAILURE, kind="died", step=0)},
    ],
)
def test_a_failure_that_may_be_the_clusters_uses_every_restart(supervise, how):
    assert supervise(CRASH | how) == (1, ["ab"] * 4)


@pytest.mark.parametrize(
    "how",
    [
        {"summary": {}},
        {"summary": {"status": "running"}},
        {"summary": {"status": "failed"}},
        {"summary": {"status": "paused"}, "notice": replace(RAISED, kind="silent")},
    ],
)
def test_a_launcher_that_exits_with_0_is_believed_only_if_the_run_agrees(supervise, how):
    assert supervise(SUCCESS | how, SUCCESS) == (0, ["ab"] * 2)
    assert supervise(SUCCESS | how) == (1, ["ab"] * 4)


@pytest.mark.parametrize(("problems", "hosts"), [({"b": "ssh"}, "a"), ({}, "ab")])
def test_a_host_lost_as_a_restart_begins_is_left_out_unless_it_is_back(supervise, problems, hosts):
    lost = {"status": 2, "notice": HOST_UNREACHABLE, "problems": problems}
    assert supervise(CRASH, lost, SUCCESS) == (0, ["ab", "ab", hosts])


@pytest.mark.parametrize(("kind", "notice"), [("ssh", HOST_UNREACHABLE), ("python", None)])
def test_the_host_check_says_when_a_host_does_not_answer(capfd, monkeypatch, kind, notice):
    problems = {"b": host_checks.HostProblem(kind, "", "")}
    monkeypatch.setattr(host_checks, "find_problems", lambda *_: problems)
    with mock.patch.dict(os.environ, {failure_notice.WANTED: "1"}), pytest.raises(SystemExit):
        host_checks.require(["b"])
    assert failure_notice.split_off(capfd.readouterr().err.splitlines()[0])[1] == notice


@pytest.mark.parametrize(
    "attempts",
    [
        [{"status": 2, "notice": REFUSED}],
        [{"status": 2, "notice": HOST_UNREACHABLE, "problems": {"b": "ssh"}}],
        [CRASH, {"status": 2, "problems": {"b": "python"}}],
        [CRASH, {"status": 2, "problems": {"b": "ssh"}, "notice": REFUSED}],
        [CRASH | {"problems": {"b": "ssh"}}, {"status": 2}],
    ],
    ids=["config", "first start", "no python", "config and host", "host already left out"],
)
def test_any_other_status_2_is_final(supervise, attempts):
    status, hosts = supervise(*attempts, SUCCESS)
    assert (status, len(hosts)) == (2, len(attempts))


def reported(capfd, failure):
    Job(None, None, None).report(failure)
    return capfd.readouterr().err


def test_a_rank_sends_no_notice_unless_launch_asked(capfd):
    assert reported(capfd, FAILURE) == "Error: Rank 0 (a) failed.\n"


def test_notices_are_short_and_equal_for_the_same_cause_on_any_rank(capfd, monkeypatch):
    monkeypatch.setenv(failure_notice.WANTED, "1")
    failures = [FAILURE, replace(FAILURE, rank=1, host="b", report="Rank 1 (b) failed.")]
    failures += [replace(FAILURE, cause="\udce9" * 999)]
    failures += [replace(FAILURE, report=f"{FAILURE.report}\nAnother traceback, the same advice")]
    first, same, *others = (reported(capfd, failure).splitlines()[0] for failure in failures)
    assert first == same and all(first != other and len(other) < 200 for other in others)


@pytest.mark.parametrize(
    ("output", "shown", "found"),
    [
        (b"[1,0]<stderr>: NOTICE[1,0]<stderr>: Error: caf\xe9\n", b"Error: caf\xe9\n", True),
        (b"[10]<stderr>:NOTICE[10]<stderr>:Error: x\n", b"[rank 10] Error: x\n", True),
        (b"[1,0]<stderr>: 50%[1,0]<stderr>: NOTICE", b"50%\n", True),
        (
            b"Error: Traceback\nhvdtrain-failure 3\n",
            b"Error: Traceback\nhvdtrain-failure 3\n",
            False,
        ),
    ],
)
def test_the_relay_takes_out_the_notice_and_rank_0s_tag(
    capfdbinary, monkeypatch, output, shown, found
):
    with monkeypatch.context() as rank:
        rank.setenv(failure_notice.WANTED, "1")
        failure_notice.send(FailureNotice.of(FAILURE))
    output = output.replace(b"NOTICE", capfdbinary.readouterr().err)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    script = f"import os; os.environ[{failure_notice.WANTED!r}]; os.write(2, {output!r})"
    attempts = Attempts()
    assert attempts.run([sys.executable, "-I", "-S", "-c", script], {}) == 0
    assert capfdbinary.readouterr().err == shown
    assert (attempts.failure and attempts.failure.step) == (5 if found else None)


def test_a_nul_from_the_launcher_does_not_reach_the_log(capfdbinary, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Attempts().run([sys.executable, "-c", r"print('abort\n\0----')"], {})
    assert capfdbinary.readouterr().out == b"abort\n----\n"
