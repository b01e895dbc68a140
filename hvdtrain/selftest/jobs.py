"""Start the selftest's jobs as a user's are started, and collect what they say."""

import contextlib
import json
import os
import re
import secrets
import shlex
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from hvdtrain.config.schema import ClusterConfig
from hvdtrain.errors import UsageError
from hvdtrain.launch import command, remote, slurm
from hvdtrain.launch.attempt import end_session, untagged

RESULT, FAULT_IS_DUE = "selftest result ", "selftest: the fault is due"
FAULT_STEP = 5
# A fault should not cost the five minutes that a real job allows.
_LIMITS = {"hang_timeout": 60.0, "start_timeout": 120.0}


@dataclass
class JobResult:
    """`status` is None after a timeout. `since_fault` counts from `FAULT_IS_DUE` to the end."""

    command: str
    status: int | None
    stdout: str
    stderr: str
    since_fault: float | None

    @property
    def results(self) -> list[dict[str, Any]]:
        """Return what the `SelftestHook` saw of each run that ended well."""
        return list(map(json.loads, re.findall(rf"(?m)^{RESULT}(.*\}})$", self.stdout)))

    @property
    def error(self) -> str:
        """Return the first line of the job's report, and the last of a traceback in it."""
        if self.status is None:
            return "the job did not end"
        # Open MPI's own notices end with a space, and have indented lines that start so.
        if first := re.search(r"(?m)^ ?Error: (.*)", self.stderr):
            raised = re.findall(r"(?m)^[\w.]*(?:Error|Exception): .*", self.stderr[first.end() :])
            headline = [] if first[1].startswith("Traceback") and raised else [first[1]]
            return " ".join([*headline, *raised[-1:]])[:400]
        return f"the job exited with status {self.status}, and no report"


class JobRunner:
    """Runs jobs on all of a cluster's ranks, or on its first. Their files go in `scratch`."""

    def __init__(self, cluster: ClusterConfig) -> None:
        self._in_slurm = cluster.scheduler == "slurm"
        if self._in_slurm and "SLURM_JOB_ID" not in os.environ:
            asked = shlex.join(slurm.resource_options(cluster))
            raise UsageError(
                f"Under Slurm the selftest needs an allocation. Put this before it: salloc {asked}"
            )
        self.slots = {} if self._in_slurm else command.slots_to_use(cluster)
        self.ranks = sum(self.slots.values()) or cluster.slurm.nodes * cluster.slurm.ranks_per_node
        if self.ranks == 1 and not self._in_slurm:
            # One GPU, or none: two ranks share it, so that sums really travel.
            self.ranks, cluster = 2, replace(cluster, ranks_per_gpu=2)
            self.slots = dict.fromkeys(self.slots, 2)
        limits = {
            k: v for k, v in _LIMITS.items() if getattr(cluster, k) == getattr(ClusterConfig(), k)
        }
        self.cluster = replace(cluster, **limits)  # type: ignore[arg-type]
        # Here, since every host has this folder, and the user's runs will go to its disk.
        self.scratch = Path.cwd() / f".hvdtrain-selftest-{secrets.token_hex(4)}"

    def train(
        self, name: str, *overrides: str, fault: str | None = None, **options: Any
    ) -> JobResult:
        """Train in the run folder `name`. `SelftestHook` has the faults, and `run` the options."""
        hook = ["hooks.selftest._target_=hvdtrain.selftest.hook.SelftestHook"]
        hook += [f"hooks.selftest.fault={fault or 'null'}", "run.allow_changes=[hooks]"]
        folder = command.literal("run.dir", str(self.scratch / name))
        return self.run(*overrides, *hook, folder, signalled=fault == "wait", **options)

    def run(
        self,
        *arguments: str,
        alone: bool = False,
        device: str | None = None,
        signalled: bool = False,
        seconds: float = 300,
    ) -> JobResult:
        """With `signalled`, the launcher gets SIGUSR1 when the job says that it is due."""
        slots = dict.fromkeys(list(self.slots)[:1], 1) if alone else self.slots
        words = [*arguments, *self._cluster_overrides(device)]
        if self._in_slurm:
            words = slurm.mpirun(self.cluster, words, 1 if alone else None)
        else:
            words = command.horovodrun(self.cluster, slots, words)
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                words,
                env=command.environment(self.cluster),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            try:
                since_fault = _await(process, stdout, signalled, seconds)
                status = process.poll()
            finally:
                _end(process)
            return JobResult(shlex.join(words), status, _text(stdout), _text(stderr), since_fault)

    def remove(self, name: str = "") -> None:
        """Delete a run folder, or all of them, on every host."""
        words, port = ["rm", "-rf", str(self.scratch / name)], self.cluster.ssh_port
        remote.on_each(self.slots or ["localhost"], lambda host: remote.run_on(host, words, port))

    def _cluster_overrides(self, device: str | None) -> list[str]:
        """Spell the cluster out: its file may be on this host alone, and a job may use a part."""
        cluster = self.cluster
        keys = ("threads", "ranks_per_gpu", *_LIMITS)
        words = [f"cluster.{key}={getattr(cluster, key)}" for key in keys if getattr(cluster, key)]
        words.append(f"cluster.device={device or cluster.device}")
        if isinstance(cluster.gpus, dict):
            words += [f"cluster.gpus.{str(h).split('.')[0]}={g}" for h, g in cluster.gpus.items()]
        elif cluster.gpus:
            words.append(f"cluster.gpus={cluster.gpus}")
        variables = cluster.variables().items()
        return words + [command.literal(f"cluster.env.{name}", text) for name, text in variables]


def _await(
    process: "subprocess.Popen[bytes]", stdout: IO[bytes], signalled: bool, seconds: float
) -> float | None:
    end, due = time.monotonic() + seconds, None
    while True:
        over = process.poll() is not None or time.monotonic() > end
        if due is None and FAULT_IS_DUE in _text(stdout):
            due = time.monotonic()
            if signalled:
                process.send_signal(signal.SIGUSR1)
        if over:
            return due and time.monotonic() - due
        time.sleep(0.1)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()  # mpirun then ends the ranks on other hosts too
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    end_session(process.pid)
    process.wait()


def _text(file: IO[bytes]) -> str:
    content = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
    return untagged(content.decode(errors="replace"))
