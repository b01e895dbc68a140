"""The part of `hvdtrain plan` that predicts a rank's memory at each level of `train.shard`."""

from typing import Any

import psutil
import torch

from hvdtrain.config.schema import Config
from hvdtrain.data.loader import LoaderOptions
from hvdtrain.data.plan import EpochPlan
from hvdtrain.data.source import Source
from hvdtrain.task import Task
from hvdtrain.text import byte_size, table
from hvdtrain.training.activations import activation_bytes
from hvdtrain.training.building.blueprint import Blueprint
from hvdtrain.training.footprint import Footprints
from hvdtrain.training.losses import can_shard_weights, loss_methods
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.rehearsal.stage import Stage, tolerating_errors

# A forward pass of a larger model would take minutes on a CPU.
_MOST_BYTES = 2**31


def measure_activations(
    blueprint: Blueprint, config: Config, source: Source, plan: EpochPlan
) -> float | None:
    """Return the most bytes that any phase keeps for a backward pass, if that can be measured."""
    cpu, split = torch.device("cpu"), config.batch.split
    weights = sum(parameter.nbytes for parameter in blueprint.task.parameters())
    if weights >= min(_MOST_BYTES, psutil.virtual_memory().available / 4):
        return None
    task, options = blueprint.whole(cpu), LoaderOptions(cpu, config.seed)
    # In fp32, since many CPUs take very long over anything else.
    stages = [Stage(task, options, "fp32", m) for m in loss_methods(type(task), config).values()]
    with tolerating_errors():
        pieces = 1 if split == "auto" else split
        return max(activation_bytes(s, source, m, pieces) for s in stages for m in plan.hardest(0))
    return None


def predict_memory(
    task: Task,
    config: Config,
    optimizers: list[ScheduledOptimizer],
    activations: float | None,
    ranks: int,
    per_host: int,
) -> dict[str, Any]:
    """Return bytes by level, and the activations that they include."""
    trained = sum(parameter.nbytes for parameter in task.parameters() if parameter.requires_grad)
    copies = sum(each.state_bytes() for each in optimizers) / max(trained, 1)
    footprints = Footprints(task, config, ranks, activations or 0)
    levels = {level: footprints.at(level, ranks, copies) for level in ("none", "optimizer")}
    if can_shard_weights(task, config):
        levels["weights"] = footprints.at("weights", ranks, copies)
        if 1 < per_host < ranks:
            levels["weights_within_host"] = footprints.at("weights", per_host, copies)
    sizes = {name: {"state": round(e.state), "peak": round(e.total)} for name, e in levels.items()}
    return {"activations": activations and round(activations), "levels": sizes}


def describe_memory(memory: dict[str, Any], config: Config) -> list[str]:
    rows = [
        [f"  train.shard={level.replace('_within_', ' train.shard_within=')}"]
        + [byte_size(sizes[key]) for key in ("state", "peak")]
        for level, sizes in memory["levels"].items()
    ]
    if (activations := memory["activations"]) is None:
        note = (
            "The peaks leave out activations: the model is too large to measure them on this CPU, "
            "or fails here."
        )
    else:
        less = f", and less in {config.train.precision}" * config.train.precision.endswith("16")
        note = f"The peaks include {byte_size(activations)} of activations in fp32{less}."
    return [table([["Memory of a rank", "state", "peak"], *rows]), note]
