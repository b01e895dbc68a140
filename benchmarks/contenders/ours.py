"""hvdtrain as users run it, with its logging, watchdog and timing on."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import torch

import hvdtrain
from benchmarks.measure import QUIET, Finished
from hvdtrain.distributed import tuning


def seconds_a_step(overrides: list[str], name: str) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings = [*QUIET, f"train.exact={name == 'exact'}", f"cluster.device={device}"]
    settings += [f"train.shard={name}"] * (name in ("optimizer", "weights"))
    # The peers keep their heaps between turns. A job grows its own once, not every few steps.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(tuning, "trim_heap"):
        hvdtrain.train({"run.dir": folder}, overrides + settings)
        return Finished(Path(folder)).per_step() if os.environ["RANK"] == "0" else 0
