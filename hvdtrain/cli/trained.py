"""Load a trained model for the commands that use one."""

import argparse
import logging
from dataclasses import dataclass
from typing import Any

from hvdtrain.checkpoint.choice import read_chosen
from hvdtrain.checkpoint.replicas import share_snapshot
from hvdtrain.cli.arguments import Parser, sources_of
from hvdtrain.cli.assembly import seated
from hvdtrain.cluster.world import World
from hvdtrain.config.checks import parse, refuse
from hvdtrain.config.compose import override
from hvdtrain.config.schema import Config
from hvdtrain.config.targets import target_problems
from hvdtrain.data.loader import Loading
from hvdtrain.task import Task
from hvdtrain.training.model import build_task

log = logging.getLogger(__name__)


@dataclass
class Trained:
    config: Config
    task: Task
    metadata: dict[str, Any]
    loading: Loading


def add_model_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument(
        "--checkpoint", default="last", metavar="WHICH", help="last (the default), best, or a step"
    )


def load_trained(world: World, args: argparse.Namespace, needs_val: bool) -> Trained:
    """Read the model on rank 0 alone, and build it on every rank."""
    with world.together():
        snapshot = read_chosen(args.run, args.checkpoint) if world.rank == 0 else None
    snapshot = share_snapshot(world, snapshot)
    assert snapshot
    weights, saved = snapshot.unpack()
    with world.together():
        # Where the run trained says nothing of where this command runs.
        threads = saved["config"]["cluster"]["threads"]
        tree = {**saved["config"], "cluster": {"threads": threads}, "loader": {}}
        problems: list[str] = []
        config = parse(override(tree, sources_of(args), args.overrides, problems), problems)
        refuse(problems + target_problems(config, ("model", "data.val")[: 1 + needs_val]))
    _, loading = seated(world, config)
    with world.together():
        task = build_task(config, saved["metadata"], loading.device, weights)
    return Trained(config, task.eval(), saved["metadata"], loading)
