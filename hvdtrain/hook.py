"""What a hook may do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvdtrain.media import Media, copied
from hvdtrain.task import Task


@dataclass
class Run:
    """What a hook sees. `folder` is None except on rank 0.

    `step` and `epoch` count those that are complete, so `epoch` is 0 until the first one ends.
    """

    task: Task
    config: dict[str, Any]
    folder: Path | None
    step: int = 0
    epoch: int = 0
    stopped: bool = False
    # The torch optimizer. Its learning rates are the schedule's to set.
    optimizer: Any = None
    # With `phases`, each one's by its name. `optimizer` is then the first that is in every step.
    optimizers: dict[str, Any] = field(default_factory=dict)
    # What the hook in hand has logged.
    _media: list[Media] = field(default_factory=list, init=False, repr=False)

    def stop(self) -> None:
        """Finish the run after this step."""
        self.stopped = True

    def log_text(self, name: str, text: str) -> None:
        """Record text at this step. A name is kept once in a step, as rank 0 first gives it."""
        self._media.append(copied("text", name, text))

    def log_image(self, name: str, image: Any) -> None:
        """Record an image likewise. It may be anything that `Task.log_image` takes."""
        self._media.append(copied("image", name, image))


class Hook:
    """Called on every rank alike. Rank 0's `state_dict` goes into each checkpoint."""

    def on_start(self, run: Run) -> None:
        """Before a job's first step; on a resume, after `load_state_dict`."""

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        """After each step, with its loss, lr, grad_norm and examples."""

    def on_evaluation(self, run: Run, scores: dict[str, Any]) -> None:
        """After each evaluation."""

    def on_checkpoint(self, run: Run) -> None:
        """Just before the state is copied into a checkpoint."""

    def on_end(self, run: Run, summary: dict[str, Any]) -> None:
        """When the job finishes or pauses, with the last checkpoint on disk."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
