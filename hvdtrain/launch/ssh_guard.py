"""The ssh that Open MPI 5 starts its daemons with.

mpirun waits for a lost host for many minutes, even after the job has failed. This gives the host
up after some silence, and ends an mpirun that then still does not leave.
"""

import os
import signal
import subprocess
import sys
import time

_TIMEOUT_VARIABLE = "HVDTRAIN_SSH_SECONDS"
_MAX_SECONDS = 60
_SSH_FAILED = 255


def install(hang_timeout: float = _MAX_SECONDS) -> None:
    """Have an mpirun that is started from this environment use the guard."""
    # Later than the watchdog, which gives the better report.
    os.environ.setdefault(_TIMEOUT_VARIABLE, str(round(min(_MAX_SECONDS, hang_timeout + 3))))
    # Open MPI splits the setting at spaces and colons.
    if not set(sys.executable) & set(" :"):
        os.environ.setdefault("PRTE_MCA_plm_ssh_agent", f"{sys.executable} -m {__name__}")


def main(arguments: list[str]) -> int:
    mpirun, seconds = os.getppid(), os.environ.get(_TIMEOUT_VARIABLE, _MAX_SECONDS)
    options = ["-x", "-oServerAliveInterval=1", f"-oServerAliveCountMax={seconds}"]
    status = subprocess.call(["ssh", *options, *arguments])
    if status == _SSH_FAILED and os.fork() == 0:
        os.setsid()
        _kill_if_stuck(mpirun)
        os._exit(0)
    return status


def _kill_if_stuck(mpirun: int) -> None:
    try:
        for _ in range(30):
            time.sleep(0.1)
            os.kill(mpirun, 0)
        os.kill(mpirun, signal.SIGKILL)
    except ProcessLookupError:
        pass


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
