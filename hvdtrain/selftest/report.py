"""Run the checks, and word their outcomes so that they can be pasted into a bug report."""

import platform
import re
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.distributed.software import versions
from hvdtrain.selftest.checks import PROMISES, Broken, Found, Skipped
from hvdtrain.selftest.jobs import RESULT, JobResult
from hvdtrain.text import duration, plural


@dataclass
class CheckResult:
    """`status` is ok, skipped or failed. A failure has its job's `command` and `output`."""

    check: str
    promise: int
    status: str
    detail: str
    seconds: float
    figures: dict[str, Any] = field(default_factory=dict)
    command: str = ""
    output: str = ""

    def line(self) -> str:
        status = self.status.upper() if self.status == "failed" else self.status
        return f"  {status:7} {self.check:20}  {self.detail} [{self.seconds:.0f} s]"


def attempt(name: str, promise: int, check: Callable[[], Found]) -> CheckResult:
    outcome, started = CheckResult(name, promise, "failed", "", 0), time.monotonic()
    try:
        found = check()
        outcome.status, outcome.detail, outcome.figures = "ok", found.detail, found.figures or {}
    except Skipped as reason:
        outcome.status, outcome.detail = "skipped", str(reason)
    except Broken as broken:
        outcome.detail, outcome.command = str(broken), broken.job.command
        outcome.output = _excerpt(broken.job)
    except Exception as error:  # a job that said something unforeseen must not stop the rest
        outcome.detail = f"{type(error).__name__}: {error}"
    outcome.seconds = round(time.monotonic() - started, 1)
    return outcome


def _excerpt(job: JobResult) -> str:
    """Return the first screen and the last steps, and then the warnings and the report."""
    screen = [line for line in job.stdout.splitlines() if not line.startswith(RESULT)]
    lines = _ends(screen, 6) + _ends(job.stderr.splitlines(), 40)
    return "\n".join(line[:600] for line in lines)


def _ends(lines: list[str], count: int) -> list[str]:
    return lines if len(lines) <= 2 * count else [*lines[:count], "...", *lines[-count:]]


def software() -> dict[str, str]:
    return {**versions(), "system": platform.platform()}


def hardware(first: JobResult | None) -> dict[str, Any]:
    """Return what a job on all ranks said of them: its first screen, and its warnings."""
    if not first:
        return {}
    screen = re.search(r"(?m)^hvdtrain \S+: (.*(\n  .*)*)", first.stdout)
    return {
        "ranks": screen[1].splitlines() if screen else [],
        # Each run of a sweep repeats them.
        "warnings": list(dict.fromkeys(re.findall(r"(?m)^Warning: (.*)", first.stderr))),
        **{key: first.results[0][key] for key in ("gpus", "cuda")},
    }


def listed(facts: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def heading(promise: int) -> str:
    return f"{promise}. {PROMISES[promise]}"


def ending(outcomes: list[CheckResult], machine: dict[str, Any]) -> str:
    """Return the hardware, each failed job's own words, and the verdict."""
    parts = []
    if machine:
        lines = [*machine["ranks"], *(f"  Warning: {each}" for each in machine["warnings"])]
        cuda = listed(machine["cuda"]) if machine["gpus"] else "No GPU was used."
        parts.append("Hardware: " + "\n".join(lines + [f"  {cuda}"] * bool(cuda)))
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    for outcome in {each.command: each for each in failed if each.command}.values():
        output = textwrap.indent(outcome.output, "  | ")
        parts.append(f"The job of {outcome.check}:\n  $ {outcome.command}\n{output}")
    counts = [sum(each.status == status for each in outcomes) for status in ("ok", "skipped")]
    verdict = [
        f"{plural(counts[0], 'check')} passed, {len(failed)} failed and {counts[1]} skipped, in "
        f"{duration(sum(outcome.seconds for outcome in outcomes))}."
    ]
    for promise in sorted({outcome.promise for outcome in failed}):
        checks = ", ".join(outcome.check for outcome in failed if outcome.promise == promise)
        verdict.append(f"Promise {promise} is broken: {PROMISES[promise]} ({checks}).")
    if failed:
        verdict.append(f"To repeat those, add: --only {','.join(each.check for each in failed)}")
    return "\n\n".join([*parts, "\n".join(verdict)])
