"""The ssh that Open MPI 5 starts its daemons with.

mpirun waits for a lost host for many minutes, even after the job has failed. This gives the host
up after some silence, and ends an mpirun that then still does not leave.
"""

import os
import signal
import subprocess
import sys
import time

_SECONDS = "HVDTRAIN_SSH_SECONDS"
_LONGEST = 60
_UNREACHED = 255


def install(hang_timeout: float = _LONGEST) -> None:
    """Have an mpirun that is started from this environment use the guard."""
    # Later than the watchdog, which gives the better report.
    os.environ.setdefault(_SECONDS, str(round(min(_LONGEST, hang_timeout + 3))))
    # Open MPI splits the setting at spaces and colons.
    if not set(sys.executable) & set(" :"):
        os.environ.setdefault("PRTE_MCA_plm_ssh_agent", f"{sys.executable} -m {__name__}")


def main(arguments: list[str]) -> int:
    mpirun, seconds = os.getppid(), os.environ.get(_SECONDS, _LONGEST)
    options = ["-x", "-oServerAliveInterval=1", f"-oServerAliveCountMax={seconds}"]
    status = subprocess.call(["ssh", *options, *arguments])
    if status == _UNREACHED and os.fork() == 0:
        os.setsid()
        _end(mpirun)
        os._exit(0)
    return status


def _end(mpirun: int) -> None:
    try:
        for _ in range(30):
            time.sleep(0.1)
            os.kill(mpirun, 0)
        os.kill(mpirun, signal.SIGKILL)
    except ProcessLookupError:
        pass


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
