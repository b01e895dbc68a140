"""Look at a run folder on this host or another."""

import json
import sys
import time
from typing import Any

from hvdtrain.checkpoint.run_folder import STOP, SUMMARY, RunFolder
from hvdtrain.distributed import network
from hvdtrain.errors import UsageError
from hvdtrain.launch import remote


def run_status(host: str | None, path: str, port: int | None = None, stop: bool = False) -> Any:
    """Return the folder's run id, whether a job holds it, its summary, and that one's age.

    With `stop`, a live job is also asked to save and pause.
    """
    if host and not network.is_local(host):
        words = [sys.executable, "-m", __name__, path, *["stop"] * stop]
        done = remote.run_on(host, words, port, timeout=30)
        if done.returncode:
            reason = remote.last_error_line(done)
            raise UsageError(f"{host} cannot be asked about {path} ({reason}). Check ssh {host}.")
        return json.loads(done.stdout.splitlines()[-1])
    folder = RunFolder(path)
    live = folder.is_live()
    if stop and live:
        try:
            (folder.path / STOP).touch()
        except OSError as error:
            raise UsageError(
                f"{folder} cannot be written ({error}). Send the job SIGUSR1."
            ) from error
    summary = folder.read(SUMMARY)
    # Worked out here, since the asking host's clock may differ.
    age = time.time() - summary.get("updated", time.time())
    return {"id": folder.run_id, "live": live, "summary": summary, "age": age}


def state_of(live: bool, summary: dict[str, Any]) -> str:
    """Return starting, running, paused, finished, failed, or dead: gone with no report."""
    status = summary.get("status")
    if live:
        return "running" if status == "running" else "starting"
    return "dead" if status in ("running", None) else str(status)


if __name__ == "__main__":
    print(json.dumps(run_status(None, sys.argv[1], stop=len(sys.argv) > 2)))
