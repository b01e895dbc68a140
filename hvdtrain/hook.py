"""What a hook may do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvdtrain.task import Task


@dataclass
class Run:
    """What a hook sees. `step` and `epoch` count those done; `folder` is None except on rank 0."""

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

    def stop(self) -> None:
        """Finish the run after this step."""
        self.stopped = True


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
