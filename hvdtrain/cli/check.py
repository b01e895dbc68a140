"""`hvdtrain check [OVERRIDES]`: test a task and its data, in one process."""

import gc
import logging
import tempfile
import time
from dataclasses import dataclass, field

from hvdtrain.activity import activity
from hvdtrain.adapter import Adapter
from hvdtrain.check.gradients import unused_parameters
from hvdtrain.check.neighbours import dependence_on_neighbours
from hvdtrain.check.overlap import shared_examples
from hvdtrain.check.repeatability import STEPS, Trace, irreproducible
from hvdtrain.cli.arguments import Parser, load_config, sources_of
from hvdtrain.cli.job import Job, import_for_optimizers, joined
from hvdtrain.cli.trial_runs import TrialAssembly, quietly, trial_run
from hvdtrain.config.schema import (
    CheckpointConfig,
    ClusterConfig,
    Config,
    LogConfig,
    ProfileConfig,
    RunConfig,
    SyncConfig,
)
from hvdtrain.data.subset import describe_subset
from hvdtrain.distributed.advice import gpu_fault, with_advice
from hvdtrain.distributed.launcher import detect
from hvdtrain.errors import JobError, UsageError
from hvdtrain.hook import Run
from hvdtrain.task import Task
from hvdtrain.text import duration, plural
from hvdtrain.training.losses import JOINT
from hvdtrain.training.model import build_task, describe_task
from hvdtrain.training.rehearsal.collectives import watching_collectives
from hvdtrain.training.rehearsal.joint import embedding_stage
from hvdtrain.training.rehearsal.stage import Stage
from hvdtrain.training.rehearsal.sums import MEAN_LOSS

log = logging.getLogger(__name__)

# A GPU's kernels add in an order that varies.
_TOLERANCE = {"cpu": 1e-9, "cuda": 1e-3}


def main(argv: list[str]) -> int:
    description = (
        "Test a task and its data for mistakes that harm training but raise no error.\nIt writes "
        "no run folder. The exit status is 0, or 2 if there are findings."
    )
    parser = Parser("check", description)
    parser.add_config()
    args = parser.read(argv)
    if detect().size > 1:
        raise UsageError("hvdtrain check needs one process. Run it without a launcher.")
    started = time.monotonic()
    config = _for_one_process(load_config(sources_of(args), args.overrides))
    with joined(config.cluster) as job, tempfile.TemporaryDirectory(prefix="hvdtrain-") as folder:
        import_for_optimizers()
        findings = _Check(job, config, folder).run()
    for number, finding in enumerate(findings, 1):
        print(f"\n{number}. {finding}")
    verdict = plural(len(findings), "finding") if findings else "No findings"
    print(f"\n{verdict}, in {duration(time.monotonic() - started)}.", flush=True)
    return 2 if findings else 0


def _for_one_process(config: Config) -> Config:
    cluster, batch, train = config.cluster, config.batch, config.train
    config.cluster = ClusterConfig(device=cluster.device, threads=cluster.threads, env=cluster.env)
    config.cluster.hang_timeout = cluster.hang_timeout
    config.run, config.checkpoint, config.sync = RunConfig(), CheckpointConfig(), SyncConfig()
    config.log, config.profile = LogConfig(tensorboard=False), ProfileConfig()
    config.loader.workers = 0
    # Two gradients have one sum in either order, so the runs can agree bit for bit.
    batch.per_rank, batch.per_step, batch.total, batch.deal = None, 2, None, "even"
    config.optim.scaling = "none"
    schedules = [(config.schedule._target_, config.schedule.arguments)]
    for node in config.phase_nodes().values():
        node["every"] = min(node.get("every") or 1, 2)  # so that each runs before the resume
        own = node.get("schedule") or {}
        schedules.append((own.get("_target_", config.schedule._target_), own))
    for target, arguments in schedules:
        # These fit the real run's number of steps.
        if str(target).endswith("OneCycleLR"):
            for name in ("total_steps", "steps_per_epoch", "epochs"):
                arguments.pop(name, None)
    train.compile, train.exact, train.max_minutes, train.shard = False, False, None, "none"
    return config


@dataclass
class _Check:
    job: Job
    config: Config
    folder: str
    findings: list[str] = field(default_factory=list)

    def run(self) -> list[str]:
        """An error ends the check, as its last finding."""
        try:
            self._test()
        except JobError as error:
            self.findings.append(str(error))
        except Exception as error:
            if gpu_fault():
                raise
            self.findings.append(f"It fails in {activity.phase}:\n{with_advice(error)}")
        return list(dict.fromkeys(self.findings))

    def _test(self) -> None:
        config = self.config
        with quietly(), self.job.cleanup:
            assembly = TrialAssembly(self.job, config, f"{self.folder}/rehearsed")
            loop = assembly.build_loop()
        data, options, device = assembly.data, assembly.loader_options, assembly.device
        log.info(f"{describe_task(loop.state.task, config.train)}, on {device}")
        for source in (data.train, *data.val.values()):
            if source is not source.whole:
                log.info(f"{describe_subset(source)}. The rest are not checked.")
        assembly.rehearse(loop, self.findings)
        phases = [
            (e.method, [n for n, _ in e.selection.named_parameters()])
            for e in loop.train_step.phases
        ]
        # A sum of more than two does depend on their order, unless it is in integers.
        config.batch.split, is_joint = options.split, JOINT in dict(phases)
        config.train.exact = (options.split > 1 or is_joint) and device.type == "cpu"
        trained = {name: p.requires_grad for name, p in loop.state.task.named_parameters()}
        self._reference = assembly.reference
        steps = loop.stream.total_steps(loop.progress)
        del loop, assembly
        gc.collect()

        # A task of its own, since the engine takes a training task's gradients away.
        with watching_collectives(self.findings, refuse=False):
            task = build_task(config, data.metadata, device)
        if isinstance(task, Adapter):  # its loss may need what these set up
            optimizer = task.attach(config.to_dict(), steps, -(-len(data.plan.epoch(0)) // 2))
            task.hook().on_start(Run(task, config.to_dict(), None, optimizer=optimizer))
        for name, parameter in task.named_parameters():
            parameter.requires_grad_(trained[name])
        stages = [(Stage(task, options, config.train.precision, m), names) for m, names in phases]
        self.findings += unused_parameters(stages, data.train, data.plan)
        self.findings += shared_examples(data.train, list(data.val.values()), options)
        del task, stages

        unbroken, task = self._trial("unbroken", STEPS, False)
        # A mean would fail this test too. Weights that have moved hide less than the first ones.
        if not any(MEAN_LOSS in finding for finding in self.findings):
            for method in dict(phases):
                stage = embedding_stage(Stage(task, options, "fp32", method))
                self.findings += dependence_on_neighbours(stage, data.train)
            del stage
        del task
        tolerance = _TOLERANCE[device.type]
        self.findings += irreproducible(lambda *how: self._trial(*how)[0], unbroken, tolerance)

    def _trial(self, name: str, steps: int, reverse: bool) -> tuple[Trace, Task]:
        folder = f"{self.folder}/{name}"
        return trial_run(self.job, self.config, folder, steps, reverse, self._reference)
