"""Where else a run's metrics, text and images may go."""

from pathlib import Path
from typing import Any


class Writer:
    """Named under `log.writers`. It runs in a process of its own, beside rank 0."""

    def open(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        """Before a job's first step. `run_id` stays the same when the run resumes."""

    def write(self, step: int, values: dict[str, float]) -> None:
        """Take numbers with names such as train/loss. After a crash, some steps come again."""

    def write_text(self, step: int, name: str, text: str) -> None:
        """Take what `log_text` was given. `name` is the user's text, and not safe as a path."""

    def write_image(self, step: int, name: str, image: Any) -> None:
        """Take what `log_image` was given, as a PIL image."""

    def close(self, status: str) -> None:
        """When the job has finished, paused or failed."""
