"""Load a trained model for the commands that use one."""

import argparse
import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.checkpoint.export import Trained, read_trained
from hvdtrain.checkpoint.sharing import SharedSnapshot
from hvdtrain.cli.arguments import Parser, sources_of
from hvdtrain.cli.job import Job, joined
from hvdtrain.cli.model_setup import ModelSetup
from hvdtrain.cli.startup import open_val, set_up_rank
from hvdtrain.config.checks import parse, refuse
from hvdtrain.config.compose import override
from hvdtrain.config.schema import ClusterConfig, Config
from hvdtrain.config.targets import target_problems
from hvdtrain.data.source import Source
from hvdtrain.distributed.world import SharedError
from hvdtrain.errors import UsageError
from hvdtrain.launch.remote import local_path
from hvdtrain.seeding import resplit_warning
from hvdtrain.task import Task
from hvdtrain.training.evaluation import Evaluator
from hvdtrain.training.frozen_base import FrozenBase
from hvdtrain.training.model import load_weights
from hvdtrain.training.parallel.placing import construct, place
from hvdtrain.training.reference import attach_reference

log = logging.getLogger(__name__)


@dataclass
class LoadedModel:
    job: Job
    config: Config
    task: Task
    metadata: dict[str, Any]
    setup: ModelSetup
    training_seed: int
    # The sets to score, if those were asked for.
    val: dict[str, Source] = field(default_factory=dict)

    def evaluator(self, sources: dict[str, Source]) -> Evaluator:
        return self.job.cleanup.enter_context(contextlib.closing(self.setup.evaluator(sources)))

    def open_val(self) -> dict[str, Source]:
        with self.job.world.fail_together():
            refuse(target_problems(self.config, ("data.val",)))
            if not self.config.val_nodes():
                raise UsageError(
                    "The config has no data.val to use. Name a dataset: data.val._target_=..."
                )
        if self.config.seed != self.training_seed:
            log.warning(resplit_warning(self.training_seed, self.config.seed))
        return open_val(self.job.world, self.config, self.metadata)


def add_model_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, a checkpoint or an export")
    parser.add_argument(
        "--checkpoint",
        default="last",
        metavar="WHICH",
        help="last (the default), best, or a step number",
    )
    parser.add_argument(
        "--average",
        type=int,
        default=1,
        metavar="N",
        help="average the weights of the N checkpoints that end with the chosen one",
    )
    parser.add_argument(
        "--no-ema",
        action="store_true",
        help="use the trained weights, not their moving average (train.ema_decay)",
    )


def read_chosen(args: argparse.Namespace) -> Trained:
    if args.average < 1:
        raise UsageError(f"--average is {args.average}, but must be at least 1.")
    return read_trained(local_path(args.run), args.checkpoint, args.average, not args.no_ema)


@contextlib.contextmanager
def loaded_model(args: argparse.Namespace, with_val: bool = False) -> Iterator[LoadedModel]:
    """Join the job, read the model on rank 0 alone, and build it on every rank."""
    with joined(ClusterConfig(), quiet_stdout=True) as job:
        world = job.world
        with world.fail_together():
            snapshot = read_chosen(args).pack() if world.rank == 0 else None
        saved = SharedSnapshot.of(world, snapshot)
        assert saved
        trained_with, metadata = saved.take("config"), saved.take("metadata")
        with world.fail_together():
            # Where the run trained says nothing of where this command runs.
            threads = trained_with["cluster"]["threads"]
            tree = {**trained_with, "cluster": {"threads": threads}, "loader": {}, "run": {}}
            tree["eval"] = {**tree["eval"], "patience": None, "target": None}
            problems: list[str] = []
            config = parse(override(tree, sources_of(args), args.overrides, problems), problems)
            refuse(problems + target_problems(config, ("model",)))
        job.set_limits(config.cluster)
        os.environ.update(config.cluster.variables())  # in time for CUDA and NCCL
        _, loader_options = set_up_rank(world, config)
        blueprint = construct(world, config, metadata, device := loader_options.device)
        model = place(blueprint, world, config.train, device, job.cleanup)
        setup, base = (
            ModelSetup(world, config, loader_options),
            FrozenBase(model.task, model.layout),
        )
        loaded = LoadedModel(job, config, model.task, metadata, setup, trained_with["seed"])
        if left_out := saved.take("base"):
            base.verify(left_out)
        if with_val:
            loaded.val, known = loaded.open_val(), saved.take("reference") or {}
            start = functools.partial(setup.start, base) if saved.has_weights else _no_reference
            attach_reference(base, loaded.val.values(), known, setup.evaluator, start)
        if saved.has_weights:
            load_weights(model.task, saved, model.layout, device, left_out)
        model.task.eval()
        yield loaded


def _no_reference() -> None:
    raise SharedError(
        "This model is scored against the weights that it started from, which an export lacks. "
        "Give the command its run folder instead of the export.",
        exit_status=2,
    )
