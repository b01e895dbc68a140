"""The command that takes a diverged run back to an earlier step."""

import os
import shlex
import shutil
import sys
from collections import Counter

from hvdtrain.cli.job import Job
from hvdtrain.config.phases import phases_of
from hvdtrain.config.schema import Config
from hvdtrain.launch import command, failure_notice


def way_back(job: Job, config: Config, has_own_rate: bool, folder: str, step: int) -> str:
    """Return the end of a sentence: today's command, with the changes that it needs."""
    rates = {"optim.lr": config.optim.lr}
    for each in phases_of(config):
        if "lr" in each.settings.optim:
            rates[f"phases.{each.name}.optim.lr"] = each.config.optim.lr
    rates, lower = ({}, "after lowering the model's own") if has_own_rate else (rates, "at a lower")
    changes = [command.literal("run.dir", folder), f"run.resume_from={step}"]
    changes += [f"{key}={rate / 10:.4g}" for key, rate in rates.items()]
    if (mirror := config.checkpoint.mirror) and job.arguments is not None:
        changes.append(command.literal("checkpoint.mirror", mirror))  # a sweep has numbered it
    if step:
        allowed = dict.fromkeys([*config.run.allow_changes, *(rates or ["model"])])
        changes.append(f"run.allow_changes=[{','.join(allowed)}]")
    if job.arguments is None:
        return f"{lower} learning rate, with these overrides:\n  {shlex.join(changes)}"
    replaced = tuple(change.partition("=")[0] + "=" for change in changes)
    kept = [word for word in job.arguments if not word.lstrip("+").startswith(replaced)]
    program, *rest = _starting(job, config, [*kept, *changes])
    words = [_short(word) if word == sys.executable else word for word in rest]
    return f"{lower} learning rate:\n  {shlex.join([_short(program), *words])}"


def _starting(job: Job, config: Config, arguments: list[str]) -> list[str]:
    hosts = Counter(job.world.hosts)
    if failure_notice.WANTED in os.environ:
        return [sys.executable, "-m", "hvdtrain", "launch", *arguments]
    if job.world.transport == "none":
        return [sys.executable, "-m", "hvdtrain", *arguments]
    slots = dict(hosts) if len(hosts) > 1 else {"localhost": job.world.size}
    return command.horovodrun(config.cluster, config.cluster.slots() or slots, arguments)


def _short(path: str) -> str:
    return name if shutil.which(name := os.path.basename(path)) == path else path
