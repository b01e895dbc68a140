"""Data-parallel PyTorch training on Horovod, with one result on any number of ranks."""

from typing import TYPE_CHECKING, Any

from hvdtrain.errors import UsageError

if TYPE_CHECKING:
    from hvdtrain.task import Task

__version__ = "0.1.0"
__all__ = ["Task", "UsageError"]


def __getattr__(name: str) -> Any:
    # Imported late: commands that only set up or launch must not pay for torch.
    if name == "Task":
        from hvdtrain.task import Task

        return Task
    raise AttributeError(f"module 'hvdtrain' has no attribute {name!r}")
