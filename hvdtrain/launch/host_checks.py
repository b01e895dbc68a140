"""Before a launch: can each host be reached, and does it have this Python and this folder?

Our build of horovodrun reaches `require` through horovodrun_check.py.
"""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from hvdtrain.launch import failure_notice, remote, ssh_guard

_CHECK = 'test -x "$1" || exit 91; test -d "$2" || exit 92'


@dataclass(frozen=True)
class HostProblem:
    """`kind` is ssh, python or directory."""

    kind: str
    cause: str
    remedy: str

    @property
    def message(self) -> str:
        return f"{self.cause}. {self.remedy}"


def find_problems(hosts: Iterable[str], port: int | None = None) -> dict[str, HostProblem]:
    """Return what keeps each host from starting a rank. Hosts that can are left out."""
    found = remote.on_each(hosts, lambda host: _check_host(host, port))
    return {host: problem for host, problem in found.items() if problem}


def require(hosts: Iterable[str], port: int | None = None) -> None:
    """Exit unless every host can start a rank, and prepare for the loss of one later."""
    # horovodrun knows no config, but its command line may.
    given = re.findall(r"\bcluster\.hang_timeout=(\d+)", " ".join(sys.argv))
    ssh_guard.install(*map(float, given[-1:]))
    if found := find_problems(hosts, port):
        if any(problem.kind == "ssh" for problem in found.values()):
            failure_notice.send(failure_notice.HOST_UNREACHABLE)
        print("Error:", "\n".join(each.message for each in found.values()), file=sys.stderr)
        sys.exit(2)


def _check_host(host: str, port: int | None) -> HostProblem | None:
    done = remote.run_on(host, ["sh", "-c", _CHECK, "sh", sys.executable, os.getcwd()], port, 30)
    if done.returncode == 91:
        return HostProblem(
            "python",
            f"{host} has no {sys.executable}, and every host needs Python at the same path",
            "Put it there with: hvdtrain setup cluster=...",
        )
    if done.returncode == 92:
        return HostProblem(
            "directory",
            f"{host} has no folder {os.getcwd()}, where the job starts",
            "Copy it there, with your own code and configs, or start from one that all hosts have.",
        )
    if done.returncode:
        ssh = f"ssh -p {port}" if port else "ssh"
        return HostProblem(
            "ssh",
            f"{host} cannot be reached over ssh ({remote.last_error_line(done)})",
            f"Check that it is up and that `{ssh} {host} true` needs no password, or leave it out.",
        )
    return None
