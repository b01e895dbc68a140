"""The checks. Each returns what it found, or raises `Broken` or `Skipped`."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hvdtrain.config.schema import PRECISIONS
from hvdtrain.config.schema.train import SHARD_LEVELS
from hvdtrain.distributed.software import has_fsdp2
from hvdtrain.launch.doctor import allreduce
from hvdtrain.selftest import workloads
from hvdtrain.selftest.agreement import TOLERANCES, disagreement
from hvdtrain.selftest.jobs import FAULT_STEP, JobResult, JobRunner
from hvdtrain.text import byte_size, plural, spans

PROMISES = {
    1: "Every GPU works",
    2: "The cluster is not a hyperparameter",
    3: "It never hangs",
    4: "Nothing is lost",
    5: "It is fast",
    6: "It is never silently wrong",
}
_LEAST_ACCURACY = 0.95
_SECONDS_TO_END = 30
_DIGITS, _EXACT_STEPS = 1437, 24

Result = dict[str, Any]


class Broken(Exception):
    def __init__(self, detail: str, job: JobResult) -> None:
        super().__init__(detail)
        self.job = job


class Skipped(Exception):
    pass


@dataclass
class Found:
    detail: str
    figures: dict[str, Any] | None = None


class Checks:
    """`first` is the first job that finished on all ranks, which shows what the hardware is."""

    def __init__(self, runner: JobRunner) -> None:
        self._launcher, self._ranks = runner, runner.ranks
        self.first: JobResult | None = None
        self._jobs: dict[str, JobResult] = {}

    def by_name(self) -> dict[str, tuple[int, Callable[[], Found]]]:
        """Return each check with the number of its promise."""
        return {
            "learns": (1, self.learns),
            "ranks": (2, self.one_hash),
            "sharding": (2, self.sharding),
            "kill": (3, self.killed_rank),
            "kernel": (3, self.failed_kernel),
            "resume": (4, self.resume),
            "signal": (4, self.signal),
            **{name: (6, functools.partial(self.agrees, name)) for name in workloads.SMALL},
            "allreduce": (5, self.bandwidth),
            **{name: (5, functools.partial(self.speed, name)) for name in workloads.FULL_SIZE},
        }

    def learns(self) -> Found:
        # On a large cluster the digits would otherwise fill too few steps.
        size = max(1, min(32, 768 // self._ranks))
        job = self._launcher.train("learns", f"batch.size={size}")
        result = self._finished(job)
        accuracy, gpus = result["val"]["accuracy"], len(result["gpus"])
        where = plural(self._ranks, "rank") + (f" on {plural(gpus, 'GPU')}" if gpus else " on CPUs")
        if result["world_size"] != self._ranks:
            raise Broken(f"{where} were started, but {result['world_size']} trained", job)
        if result["idle_ranks"]:
            raise Broken(f"rank {spans(result['idle_ranks'])} had no work", job)
        if gpus and result["device"] != "cuda":
            raise Broken("the ranks have GPUs, but the model is on the CPU", job)
        if accuracy < _LEAST_ACCURACY:
            raise Broken(f"the digits reach {accuracy:.1%}, under {_LEAST_ACCURACY:.0%}", job)
        return Found(f"the digits reach {accuracy:.1%} with {where}", {"accuracy": accuracy})

    def one_hash(self) -> Found:
        self._need_one_gpu_model()
        one, job = self._hash("one"), self._exact("all")
        if (found := self._hash("all")) != one:
            raise Broken(f"train.exact gives {one} on 1 rank, but {found} on {self._ranks}", job)
        return Found(f"train.exact gives {one} on 1 rank and on {self._ranks}")

    def sharding(self) -> Found:
        """One job runs each level in turn: with float sums, and then with exact ones."""
        levels = SHARD_LEVELS if has_fsdp2() else SHARD_LEVELS[:2]
        words = [
            f"train.shard={','.join(levels)}",
            f"train.exact=false{',true' * (not self._mixed)}",
        ]
        words += ["optim=adamw", "optim.fused=false", "optim.clip_norm=1", "train.ema_decay=0.9"]
        words += [
            word for word in self._exact_settings() if word.startswith(("model", "batch", "optim"))
        ]
        words += [f"{key}={workloads.STEPS}" for key in ("train.max_steps", "eval.every_steps")]
        job = self._launcher.train("sharding", "--multirun", *words, "checkpoint.every_steps=2")
        self._finished(job)
        kinds = len(job.results) // len(levels)
        floats, exact = job.results[::kinds], job.results[1::kinds] if kinds > 1 else []
        for level, result in zip(levels[1:], floats[1:], strict=True):
            apart, where = disagreement(result, floats[0], "unsharded")
            if apart > TOLERANCES["fp32"]:
                raise Broken(f"with train.shard={level}, {where}", job)
        hashes = [result["weights_sha256"][:12] for result in exact]
        if len(set(hashes)) > 1:
            raise Broken(f"train.exact gives {', '.join(hashes)} with {', '.join(levels)}", job)
        detail = f"train.shard={' and '.join(levels[1:])} agree with none"
        detail += f", and give {hashes[0]} under train.exact" if hashes else ""
        return Found(detail + "; weights needs torch 2.13" * (levels != SHARD_LEVELS))

    def killed_rank(self) -> Found:
        return self._named(self._exact("killed", "kill"), "died")

    def failed_kernel(self) -> Found:
        job = self._exact("kernel", "kernel")
        return self._named(job, "device-side assert|IndexError")

    def resume(self) -> Found:
        self._need_one_gpu_model()
        self._exact("killed", "kill")
        step = self._resumes("killed", self._hash("one"), alone=True)
        return Found(f"the killed run resumes after step {step} on 1 rank, to the same weights")

    def signal(self) -> Found:
        job = self._exact("signalled", "wait")
        result = self._finished(job)
        if (result["reason"], result["checkpoint"]) != ("a signal", result["step"]):
            raise Broken(
                f"after SIGUSR1 the job ended at step {result['step']} ({result['reason']}), "
                f"with a checkpoint of step {result['checkpoint']}",
                job,
            )
        step = self._resumes("signalled", None if self._mixed else self._hash("all"), alone=False)
        return Found(f"SIGUSR1 saves step {step}, and the run goes on from there")

    def agrees(self, name: str) -> Found:
        _need_packages(name)
        settings = workloads.small(name, self._ranks, self._launcher.scratch)
        job = self._launcher.train(f"{name}-cpu", *settings, alone=True, device="cpu")
        reference = self._finished(job)
        left, figures, faults = list(PRECISIONS), {}, []
        while left:
            # One job tries them in turn, and after a failure another takes the rest.
            sweep = ("--multirun", f"train.precision={','.join(left)}")
            job = self._launcher.train(f"{name}-{left[0]}", *settings, *sweep)
            self.first = self.first or (job if job.results else None)
            for result in job.results:
                precision = left.pop(0)
                figures[precision], where = disagreement(result, reference)
                if figures[precision] > TOLERANCES[precision]:
                    faults.append((f"in {precision}, {where}", job))
            if job.status != 0 or not job.results:
                faults.append((f"in {left.pop(0) if left else precision}: {job.error}", job))
        if faults:
            raise Broken("; ".join(detail for detail, _ in faults), faults[0][1])
        shown = ", ".join(f"{precision} {value:.0e}" for precision, value in figures.items())
        return Found(f"{workloads.STEPS} steps differ from one CPU rank's by {shown}", figures)

    def bandwidth(self) -> Found:
        job = self._launcher.run("doctor", allreduce.AS_RANK)
        if not (timing := allreduce.read(job.stdout)):
            raise Broken(job.error, job)
        detail = f"{timing.describe()}: {timing.bandwidth / 1e9:.3g} GB/s from each rank"
        return Found(detail, {"seconds": timing.seconds, "bytes_per_second": timing.bandwidth})

    def speed(self, name: str) -> Found:
        _need_packages(name)
        if not self.first:
            self._finished(self._launcher.train("probe", "train.max_steps=1", "data.val=null"))
        assert self.first
        gpus = len(self.first.results[0]["gpus"])
        # Ranks that share a device would only measure each other.
        ranks = self._ranks if gpus == self._ranks else 1
        workload = workloads.full_size(name, ranks, bool(gpus), steps=13 if gpus else 5)
        job = self._launcher.train(name, *workload.overrides, alone=ranks == 1, seconds=900)
        self._launcher.remove(name)
        if re.search("Memory ran out|does not fit in memory", job.stderr):
            raise Skipped(f"a microbatch of {workload.shape} does not fit in memory")
        speed = self._finished(job)["speed"]
        devices = plural(ranks, "GPU" if gpus else "CPU rank")
        return Found(
            f"{speed['examples_per_second']:,.4g} examples/s on {devices}; {workload.shape} take "
            f"{1000 / speed['steps_per_second']:,.0f} ms and {byte_size(speed['memory'])}",
            {**speed, "ranks": ranks, "microbatch": workload.shape},
        )

    def _finished(self, job: JobResult) -> Result:
        if job.status != 0 or not job.results:
            raise Broken(job.error, job)
        if "Traceback" in job.stderr:
            raise Broken("the job ended well, but printed a traceback", job)
        if not self.first and job.results[0]["world_size"] == self._ranks:
            self.first = job
        return job.results[0]

    @property
    def _mixed(self) -> bool:
        return bool(self.first and len(set(self.first.results[0]["gpus"])) > 1)

    def _need_one_gpu_model(self) -> None:
        if self._mixed:
            raise Skipped("train.exact needs one GPU model; choose with cluster.gpus")

    def _exact_settings(self) -> list[str]:
        per_step = 2 * self._ranks
        size = max(2, min(16, _DIGITS // (2 * per_step)))
        words = [f"train.exact={not self._mixed}", "model.dropout=0.1", "data.val=null"]
        words += [f"batch.size={size}", f"batch.per_step={per_step}", "optim.scaling=none"]
        return [*words, f"train.max_steps={_EXACT_STEPS}"]

    def _exact(self, name: str, fault: str | None = None) -> JobResult:
        """Several checks look at one job, which runs once."""
        if name not in self._jobs:
            # Only the killed run may have a checkpoint that it was not asked for.
            every = f"checkpoint.every_steps={1 if fault == 'kill' else _EXACT_STEPS}"
            self._jobs[name] = self._launcher.train(
                name, *self._exact_settings(), every, fault=fault, alone=name == "one"
            )
        return self._jobs[name]

    def _hash(self, name: str) -> str:
        return self._finished(self._exact(name))["weights_sha256"][:12]

    def _named(self, job: JobResult, cause: str) -> Found:
        rank = self._ranks - 1
        if job.status is None or job.since_fault is None:
            raise Broken(
                job.error
                if job.status != 0
                else "the job ended before the test could make a rank fail",
                job,
            )
        report = re.search(rf"(?s)Error: Rank {rank} \(.*", job.stderr)
        if job.status == 0 or not (report and (found := re.search(cause, report[0]))):
            raise Broken(f"rank {rank} and the cause are not named: {job.error}", job)
        if job.since_fault > _SECONDS_TO_END:
            raise Broken(f"the job took {job.since_fault:.0f} s to end after the fault", job)
        detail = f"rank {rank} is named ({found[0]}), and the job ends in {job.since_fault:.1f} s"
        return Found(detail, {"seconds": job.since_fault})

    def _resumes(self, name: str, unbroken: str | None, alone: bool) -> int:
        """Return the step that a run goes on from."""
        every = f"checkpoint.every_steps={_EXACT_STEPS}"
        job = self._launcher.train(name, *self._exact_settings(), every, alone=alone)
        found = self._finished(job)["weights_sha256"][:12]
        start = re.search(r"resumes after step (\d+)", job.stdout)
        # The newest checkpoint may still have been on its way to the disk.
        if not start or int(start[1]) < FAULT_STEP - 2:
            raise Broken(f"the run starts again after step {start[1] if start else 0}", job)
        if unbroken and found != unbroken:
            raise Broken(f"the resumed run ends with {found}, and an unbroken one {unbroken}", job)
        return int(start[1])


def _need_packages(name: str) -> None:
    if missing := workloads.missing_packages(name):
        raise Skipped(f"not installed: {', '.join(missing)}")
