"""Data-parallel PyTorch training on Horovod, with one result on any number of ranks."""

import importlib
from typing import TYPE_CHECKING, Any

from hvdtrain.errors import UsageError

if TYPE_CHECKING:
    from hvdtrain.cli.library import train
    from hvdtrain.hook import Hook
    from hvdtrain.mixture import Mixture
    from hvdtrain.task import Task
    from hvdtrain.training.optim.muon import Muon
    from hvdtrain.writer import Writer

__version__ = "0.1.0"
__all__ = ["Hook", "Mixture", "Muon", "Task", "UsageError", "Writer", "train"]

_HOMES = {
    "Hook": "hook",
    "Mixture": "mixture",
    "Muon": "training.optim.muon",
    "Task": "task",
    "Writer": "writer",
    "train": "cli.library",
}


def __getattr__(name: str) -> Any:
    # Imported late: commands that only set up or launch must not pay for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'hvdtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hvdtrain.{_HOMES[name]}"), name)
