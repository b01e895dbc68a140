"""Where else a run's metrics may go."""

from pathlib import Path
from typing import Any


class Writer:
    """Named under `log.writers`. It runs in a process of its own, beside rank 0."""

    def open(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        """Before a job's first step. `run_id` stays the same when the run resumes."""

    def write(self, step: int, values: dict[str, float]) -> None:
        """Take numbers with names such as train/loss. After a crash, some steps come again."""

    def close(self, status: str) -> None:
        """When the job has finished, paused or failed."""
