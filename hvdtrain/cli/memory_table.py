"""The part of `hvdtrain plan` that predicts a rank's memory at each level of `train.shard`."""

from typing import Any

import psutil
import torch

from hvdtrain.config.schema import Config
from hvdtrain.data.loader import LoaderOptions
from hvdtrain.data.plan import EpochPlan
from hvdtrain.data.source import Source
from hvdtrain.text import byte_size, table
from hvdtrain.training.activations import activation_bytes
from hvdtrain.training.building.blueprint import Blueprint
from hvdtrain.training.footprint import Footprints
from hvdtrain.training.rehearsal.stage import Stage, tolerating_errors

# A forward pass of a larger model would take minutes on a CPU.
_MOST_BYTES = 2**31


def predict_memory(
    blueprint: Blueprint, config: Config, source: Source, plan: EpochPlan, ranks: int, per_host: int
) -> dict[str, Any]:
    """Return bytes by level, and the activations that they include, if those could be measured."""
    task, cpu, activations = blueprint.task, torch.device("cpu"), None
    weights = sum(parameter.nbytes for parameter in task.parameters())
    if weights < min(_MOST_BYTES, psutil.virtual_memory().available / 4):
        options, split = LoaderOptions(cpu, config.seed), config.batch.split
        # In fp32, since many CPUs take very long over anything else.
        stage = Stage(blueprint.whole(cpu), options, "fp32")
        with tolerating_errors():
            pieces = 1 if split == "auto" else split
            activations = max(activation_bytes(stage, source, m, pieces) for m in plan.hardest(0))
    footprints = Footprints(task, config, ranks, activations or 0)
    levels = {level: footprints.at(level, ranks) for level in ("none", "optimizer", "weights")}
    if 1 < per_host < ranks:
        levels["weights_within_host"] = footprints.at("weights", per_host)
    sizes = {name: {"state": round(e.state), "peak": round(e.total)} for name, e in levels.items()}
    return {"activations": activations and round(activations), "levels": sizes}


def describe_memory(memory: dict[str, Any], config: Config) -> list[str]:
    rows = [
        [f"  train.shard={level.replace('_within_', ' train.shard_within=')}"]
        + [byte_size(sizes[key]) for key in ("state", "peak")]
        for level, sizes in memory["levels"].items()
    ]
    if (activations := memory["activations"]) is None:
        note = "The peaks leave out activations: the model is too large, or fails, on this CPU."
    else:
        less = f", and less in {config.train.precision}" * config.train.precision.endswith("16")
        note = f"The peaks include {byte_size(activations)} of activations in fp32{less}."
    return [table([["Memory of a rank", "state", "peak"], *rows]), note]
