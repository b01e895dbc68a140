"""Restart a failed job from its last checkpoint, on the hosts that still answer."""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.config.schema import GLOBAL_BATCH_KEYS, Config
from hvdtrain.errors import ENDED_WELL, UsageError
from hvdtrain.launch import command, host_checks, remote
from hvdtrain.launch.attempt import Attempts, say
from hvdtrain.launch.failure_notice import HOST_UNREACHABLE, MUST_RESUME
from hvdtrain.text import plural

_MAX_BACKOFF = 600
_LOCK_WAIT_SECONDS = 30
_STOP_POLL_SECONDS = 2

RunStatus = dict[str, Any]


@dataclass
class Supervisor:
    """`start` makes the command for some hosts. `run_status` asks a host about the run folder.

    `tell` does so too, and leaves word there that `launch` has arrived or is leaving.
    """

    config: Config
    slots: dict[str, int]
    arguments: list[str]
    start: Callable[[dict[str, int], list[str]], list[str]]
    run_status: Callable[[str], RunStatus | None]
    attempts: Attempts = field(default_factory=Attempts)
    may_restart: Callable[[], bool] = lambda: True
    tell: Callable[[str, str], object] = lambda host, order: None
    was_stopped: bool = False

    def run(self) -> int:
        """Return the job's exit status."""
        self._first_host = next(iter(self.slots))
        # This host may have the folder too, for the log of --detach.
        self._answering = list(dict.fromkeys([*self.slots, "localhost"]))
        remote.on_each(self._answering, lambda host: self.tell(host, "arrive"))
        try:
            return self._run()
        finally:
            remote.on_each(self._answering, lambda host: self.tell(host, "leave"))

    def _run(self) -> int:
        rules, slots, previous, restarts = self.config.launch, self.slots, None, 0
        self._last_status = self.run_status(self._first_host) or {}
        self._has_begun = False
        while True:
            words = self.start(slots, self._arguments_for(slots))
            say(shlex.join(words))
            more = {MUST_RESUME: "1"} if self._has_begun else {}
            status = self.attempts.run(words, command.environment(self.config.cluster) | more)
            self._has_begun |= bool(self.attempts.failure and self.attempts.failure.step)
            # mpirun may exit with 0 when it loses a daemon, with its host or to Slurm.
            if status == 0 and not self._has_ended_well(next(iter(slots))):
                status = 1
            if status == 0 or self.attempts.asked:
                return status
            # Status 2 is a wrong config, unless a host went away just as the job restarted.
            if status == 2 and not (restarts and self.attempts.failure == HOST_UNREACHABLE):
                return status
            if not self.may_restart():
                return status
            failure = self._failure_signature(next(iter(slots)))
            if failure and failure == previous:
                say("The job failed in the same way at the same step, so it is not tried again.")
                return status
            previous, slots = failure, {}
            while not slots:
                if (restarts := restarts + 1) > rules.max_restarts:
                    say(f"Giving up after {plural(restarts - 1, 'restart')} (launch.max_restarts).")
                    return 1
                wait = min(rules.backoff * 2 ** (restarts - 1), max(rules.backoff, _MAX_BACKOFF))
                say(f"Restart {restarts} of {rules.max_restarts} in {wait:g} s.")
                if not self._wait(wait):
                    slots = self._usable_hosts()
                if self.was_stopped:
                    say("hvdtrain stop was called, so the job is not restarted.")
                    return 0
                if self.attempts.asked or not self.may_restart():
                    return status

    def summary(self, host: str) -> RunStatus:
        return (self.run_status(host) or {}).get("summary", {})

    def _has_ended_well(self, host: str) -> bool:
        is_over = self.summary(host).get("status") in ENDED_WELL
        return is_over and not self.attempts.failure

    def _wait(self, seconds: float) -> bool:
        """Wait before a restart. Returns whether `hvdtrain stop` has come."""
        slices = max(1, math.ceil(seconds / _STOP_POLL_SECONDS))
        for _ in range(slices):
            self.attempts.pause(seconds / slices)
            if self.attempts.asked or (self._look_around(self._answering) and self.was_stopped):
                break
        return self.was_stopped

    def _look_around(self, hosts: list[str]) -> dict[str, RunStatus]:
        found = {host: f for host, f in remote.on_each(hosts, self.run_status).items() if f}
        self._answering = list(dict.fromkeys([*found, "localhost"]))
        self.was_stopped |= any(facts.get("stop") for facts in found.values())
        self._has_begun |= any(found[host].get("id") for host in found if host in self.slots)
        return found

    def _failure_signature(self, host: str) -> tuple[Any, ...] | None:
        """Return what a repeat of the failure would share, or None if it is not the job's own."""
        before, self._last_status = self._last_status, self.run_status(host) or self._last_status
        summary = self._last_status.get("summary", {})
        error = summary.get("error")
        if error and summary.get("started") != before.get("summary", {}).get("started"):
            rank = error["rank"] if error["kind"] == "died" else None
            own = error["kind"] not in ("silent", "transient")
            own &= bool(error["step"]) or error["kind"] != "died"
            # With batch.split=auto, a job that ran out of memory comes back with smaller pieces.
            return (error["step"], error["cause"], rank, summary.get("split")) if own else None
        # With nothing in the run folder, only an exception is known to be the job's own fault.
        notice = self.attempts.failure
        raised = notice and notice.kind == "error" and notice.exit_status != UsageError.exit_status
        return (notice,) if raised else None

    def _usable_hosts(self) -> dict[str, int]:
        """Return the hosts for the next attempt, or none if it must wait."""
        named, port = self.config.cluster.slots(), self.config.cluster.ssh_port
        problems = host_checks.find_problems(self.slots, port) if named else {}
        slots = {host: count for host, count in self.slots.items() if host not in problems}
        for problem in problems.values():
            say(f"{problem.cause}." if problem.kind == "ssh" else problem.message)
        if len(slots) < min(self.config.launch.min_hosts, len(self.slots)):
            least = self.config.launch.min_hosts
            say(f"Only {plural(len(slots), 'host')} can work, fewer than launch.min_hosts={least}.")
            return {}
        host, found = next(iter(slots)), self._look_around([*dict.fromkeys([*slots, "localhost"])])
        current, rules = found.get(host, {}), self.config.checkpoint
        # The job itself looks for a copy or the mirror, and fails if it finds neither.
        if host != self._first_host and not (current.get("id") or rules.copies > 1 or rules.mirror):
            say(
                f"The run folder is on {self._first_host}, and {host} cannot see it. Going on "
                f"without {self._first_host} would start from step 0, so the job waits for it. "
                "With checkpoint.copies=2 it would not have to."
            )
            return {}
        # A rank 0 that was cut off holds the folder until its own watchdog ends it.
        for _ in range(_LOCK_WAIT_SECONDS):
            if not current.get("live") or self.attempts.asked:
                break
            self.attempts.pause(1)
            current = self.run_status(host) or {}
        self._last_status = current if current.get("id") else self._last_status
        if problems:
            say(f"Going on without {', '.join(problems)}. batch.per_step keeps the global batch.")
        return slots

    def _arguments_for(self, slots: dict[str, int]) -> list[str]:
        """On fewer hosts, keep the global batch that all of them had."""
        if slots == self.slots:
            return self.arguments
        batch = self.config.batch
        per_step = self._last_status.get("summary", {}).get("per_step")
        per_step = per_step or batch.microbatches_per_step(sum(self.slots.values()))
        replaced = tuple(f"batch.{name}=" for name in GLOBAL_BATCH_KEYS)
        kept = [word for word in self.arguments if not word.lstrip("+").startswith(replaced)]
        hosts = ",".join(f"{host}:{count}" for host, count in slots.items())
        gpus = self.config.cluster.gpus
        kept += (
            [f"~cluster.gpus.{h}" for h in gpus if h not in slots] if isinstance(gpus, dict) else []
        )
        return [*kept, f"cluster.hosts=[{hosts}]", f"batch.per_step={per_step}"]
