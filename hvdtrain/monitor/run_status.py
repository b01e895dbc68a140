"""Look at a run folder on this host or another, or at a mirror."""

import contextlib
import json
import os
import sys
import time
from typing import Any

from hvdtrain.checkpoint.backup.reading import is_mirror, reading_mirror
from hvdtrain.checkpoint.directory import CheckpointDirectory
from hvdtrain.checkpoint.lineage import current
from hvdtrain.checkpoint.run_folder import JOBS, LAUNCHED, METRICS, STOP, SUMMARY, RunFolder
from hvdtrain.distributed import network
from hvdtrain.errors import JobError, UsageError
from hvdtrain.launch import remote
from hvdtrain.monitor.job_record import GIT


def run_status(host: str | None, path: str, port: int | None = None, order: str = "") -> Any:
    """Return the run's id, whether a job or `launch` is at work on it, its summary, and its age.

    The `order` "stop" asks those to stop. `launch` gives "arrive" and "leave" for itself.
    """
    if host and not network.is_local(host):
        done = remote.run_on(host, [sys.executable, "-m", __name__, path, order], port, timeout=30)
        if done.returncode:
            reason = remote.last_error_line(done)
            raise UsageError(f"{host} cannot be asked about {path} ({reason}). Check ssh {host}.")
        return json.loads(done.stdout.splitlines()[-1])
    if is_mirror(path):
        return _mirror_status(path)
    folder = RunFolder(path)
    live, summary = folder.is_live(), folder.read(SUMMARY)
    _carry_out(order, folder, live)
    if summary and folder.run_id:
        # A job that was killed has not said how far it got.
        saved = max(CheckpointDirectory(folder.path).steps(), default=None)
        summary["checkpoint"] = saved
        if summary.get("status") in ("running", "failed"):
            summary["step"] = max(summary.get("step", 0), saved or 0, _last_logged_step(folder))
    records = sorted(folder.path.glob(f"{JOBS}/job-*/{GIT}"))
    return {
        **_facts(folder.run_id, live, summary),
        "git": folder.read(str(records[-1].relative_to(folder.path))) if records else {},
        "launched": os.path.exists(folder.path / LAUNCHED),
        "stop": os.path.exists(folder.path / STOP),
    }


def state_of(live: bool, summary: dict[str, Any]) -> str:
    """Return starting, running, paused, finished, failed, or dead: gone with no report."""
    status = summary.get("status")
    if live:
        return "running" if status == "running" else "starting"
    return "dead" if status in ("running", None) else str(status)


def _facts(run_id: str | None, live: bool, summary: dict[str, Any]) -> dict[str, Any]:
    # Worked out here, since the asking host's clock may differ.
    age = time.time() - summary.get("updated", time.time())
    return {"id": run_id, "live": live, "summary": summary, "age": age}


def _mirror_status(url: str) -> dict[str, Any]:
    with reading_mirror(url) as (mirror, holdings):
        summary = mirror.summary()
    saved = max(current(holdings.manifests, holdings.identity.forks), default=None)
    summary = {**summary, "checkpoint": saved, "backups": {}}
    live = summary.get("status", "running") == "running"
    return {**_facts(holdings.identity.id, live, summary), "mirror": True}


def _carry_out(order: str, folder: RunFolder, live: bool) -> None:
    stop, launched = folder.path / STOP, folder.path / LAUNCHED
    try:
        if order == "stop" and (live or os.path.exists(launched)):
            stop.touch()
        elif order in ("arrive", "leave") and not live and folder.path.is_dir():
            stop.unlink(missing_ok=True)
            launched.touch() if order == "arrive" else launched.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"{folder} cannot be written ({error}). To pause the job, send it SIGUSR1."
        ) from error


def _last_logged_step(folder: RunFolder) -> int:
    with contextlib.suppress(OSError), (folder.path / METRICS).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2**16))
        for line in reversed(file.readlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                return int(json.loads(line)["step"])
    return 0


if __name__ == "__main__":
    try:
        print(json.dumps(run_status(None, sys.argv[1], order="".join(sys.argv[2:]))))
    except JobError as error:
        sys.exit(str(error))
