"""`--multirun`: one run after another, whatever becomes of each, and a table of them all."""

import functools
import logging
from typing import Any

from hvdtrain.activity import activity
from hvdtrain.checkpoint.run_folder import SUMMARY, RunFolder
from hvdtrain.cli.assembly import train
from hvdtrain.cli.job import QUIT, Job, reporting
from hvdtrain.config.schema import Config
from hvdtrain.distributed.advice import gpu_fault
from hvdtrain.errors import ReportedError
from hvdtrain.monitor.job_record import Code, code_folders
from hvdtrain.text import table

log = logging.getLogger(__name__)


def run_sweep(
    job: Job, flags: list[str], runs: list[tuple[list[str], Config]], default_dir: str
) -> int:
    """Return the exit status: 0 if no run has failed, and 2 only if all were refused."""
    _give_each_its_own_place([config for _, config in runs], default_dir)
    shared = set.intersection(*(set(overrides) for overrides, _ in runs))
    rows, statuses = [["Job", "Overrides", "Result", "Step", "Best", "Folder"]], []
    # Every run's modules are imported already, so later edits are not what it trains.
    job.code_at = functools.cache(Code)
    if job.console:
        for _, config in runs:
            job.code_at(code_folders(config), config.log.diff)
    for number, (overrides, config) in enumerate(runs, 1):
        log.info(f"Job {number} of {len(runs)}: {' '.join(overrides)}")
        job.arguments = [*flags, *overrides]
        status, summary = _attempt(job, config)
        statuses.append(status)
        own = " ".join(word for word in overrides if word not in shared)
        rows.append([str(number), own, *_cells(summary, config), str(config.run.dir)])
        # A stop may have come too late to pause the run.
        if any(job.world.allgather(activity.stop_requested or job.signals.pause)):
            break
    if len(statuses) < len(runs):
        log.info(f"The sweep stops here, with {len(runs) - len(statuses)} of its jobs not begun.")
    if len(runs) > 1:
        log.info(table(rows))
    return min(statuses) or int(any(statuses))


def _give_each_its_own_place(configs: list[Config], default_dir: str) -> None:
    folders, mirrors = [c.run.dir for c in configs], [c.checkpoint.mirror for c in configs]
    for number, config in enumerate(configs):
        if len(set(folders)) < len(folders) or folders == [default_dir]:
            config.run.dir = f"{config.run.dir}/{number}"
        if (mirror := config.checkpoint.mirror) and mirrors.count(mirror) > 1:
            config.checkpoint.mirror = f"{mirror.rstrip('/')}/{number}"


def _attempt(job: Job, config: Config) -> tuple[int, dict[str, Any]]:
    try:
        with job.cleanup, reporting(job):
            return 0, train(job, config, in_sweep=True)
    except ReportedError as error:
        if gpu_fault() or isinstance(error.__cause__, QUIT):
            raise
        return error.exit_status, {**_last_news(job, config), "status": "failed"}
    finally:
        if job.console:
            job.console.copy_to(None)
        job.record_failure = lambda failure: None


def _last_news(job: Job, config: Config) -> dict[str, Any]:
    return RunFolder(str(config.run.dir)).read(SUMMARY) if job.world.rank == 0 else {}


def _cells(summary: dict[str, Any], config: Config) -> list[str]:
    best, metric = summary.get("best") or {}, config.eval.metric
    step = f"{summary['step']:,}" if "step" in summary else "-"
    return [
        summary["status"],
        step,
        f"{metric} {best[metric]:.4g} at {best['step']:,}" if metric in best else "-",
    ]
