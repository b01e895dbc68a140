"""What the engine offers a task that wraps another trainer's model. It is not public."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from hvdtrain.config.schema import Config
from hvdtrain.hook import Hook
from hvdtrain.task import Task


class Adapter(Task):
    """Training calls `attach`, `hook` and `unhonoured` once each, in that order."""

    # How many microbatches of its epoch or set come before the one in hand. The engine sets it.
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
        """After the rehearsal, yield a warning for each thing that the model will not get."""
        yield from ()

    def compile_step(self, compiled: Callable[[Any], Any]) -> None:
        """If `train.compile` finds no blocks, apply this to the model's own step, not to `loss`."""

    def take_notes(self) -> list[tuple[int, Any]]:
        """After a step, return (batch_index, note) for what each microbatch has left here."""
        return []

    def join_notes(self, notes: list[Any], ends_epoch: bool) -> None:
        """Take the notes of all ranks, in the order of their microbatches, before the hooks run."""

    def figures(self) -> dict[str, float]:
        """Return values for the line of metrics that is being written."""
        return {}

    def begin_evaluation(self) -> None:
        """Called on every rank before each set, whether or not the rank gets any of it."""

    def leave_evaluation(self) -> None:
        """Called in place of `scores`, when a stop has cut the set short."""


def has_hooks(task: Task, config: Config) -> bool:
    return isinstance(task, Adapter) or any(config.hooks.values())


def note_batch_index(task: Task, number: int) -> None:
    if isinstance(task, Adapter):
        task.batch_index = number
