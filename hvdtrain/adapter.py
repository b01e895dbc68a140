"""What the engine offers a task that wraps another trainer's model. It is not public."""

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from hvdtrain.config.schema import Config
from hvdtrain.hook import Hook
from hvdtrain.task import Task


class Adapter(Task):
    """Training calls `attach`, `hook` and `unhonoured` once each, in that order."""

    # The number of the microbatch in hand, within its epoch or evaluation set. The engine sets it.
    batch_index = 0

    def attach(self, config: dict[str, Any], steps: int, steps_per_epoch: int) -> Optimizer | None:
        """Return the model's own optimizer, or None to take the config's optimizer and schedule.

        The weights are on the device by now. The engine steps such an optimizer and saves its
        state, but leaves it to the `hook` to change and to save the learning rates.
        """
        return None

    def hook(self) -> Hook:
        """Return a hook that is called before the config's."""
        return Hook()

    def unhonoured(self) -> Iterator[str]:
        """Yield a warning for each thing that the model asks for, and will not get."""
        yield from ()


def has_hooks(task: Task, config: Config) -> bool:
    return isinstance(task, Adapter) or any(config.hooks.values())


def note_batch_index(task: Task, number: int) -> None:
    if isinstance(task, Adapter):
        task.batch_index = number
