"""Where each rank's time goes. Pure logic on the rows that ranks exchange in every step."""

from enum import IntEnum
from typing import Any

import numpy as np


class Column(IntEnum):
    """Seconds up to OTHER; then seconds that overlap those, two counts, and two gauges."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    EXCHANGE = 3
    OPTIMIZER = 4
    EVALUATION = 5
    SAVING = 6
    OTHER = 7
    READING = 8
    DECODING = 9
    CORE_WAIT = 10
    MICROBATCHES = 11
    BYTES = 12
    MEMORY = 13
    GPU_USE = 14


PHASES = (
    "data",
    "compute",
    "communication",
    "waiting",
    "optimizer",
    "evaluation",
    "saving",
    "other",
)


class Timings:
    """Sums over steps, with a row for each rank."""

    def __init__(self, ranks: int) -> None:
        self.sums, self.steps, self._unhidden = np.zeros((ranks, len(Column))), 0, 0.0

    def add(self, rows: np.ndarray, is_step: bool = True) -> None:
        # Ranks leave the exchange together, so the last to come waits for the wire alone.
        self._unhidden += rows[:, Column.EXCHANGE].min()
        self.sums += rows
        self.sums[:, Column.MEMORY :] = rows[:, Column.MEMORY :]
        self.steps += is_step

    def since(self, earlier: "Timings") -> "Timings":
        span = Timings(len(self.sums))
        span.sums, span.steps = self.sums - earlier.sums, self.steps - earlier.steps
        span.sums[:, Column.MEMORY :] = self.sums[:, Column.MEMORY :]
        span._unhidden = self._unhidden - earlier._unhidden
        return span

    def __getitem__(self, column: Column) -> np.ndarray:
        return self.sums[:, column]

    def phases(self) -> dict[str, np.ndarray]:
        """Return each phase's seconds on every rank."""
        derived = {
            "compute": self[Column.FORWARD] + self[Column.BACKWARD],
            "communication": np.full(len(self.sums), self._unhidden),
            "waiting": self[Column.EXCHANGE] - self._unhidden,
        }
        return {
            name: derived[name] if name in derived else self[Column[name.upper()]]
            for name in PHASES
        }

    @property
    def seconds(self) -> float:
        return float(self.sums[:, : Column.READING].sum(1).mean())

    @property
    def training_seconds(self) -> float:
        return self.seconds - float((self[Column.EVALUATION] + self[Column.SAVING]).mean())

    def by_rank(self) -> list[dict[str, Any]]:
        columns = {
            **self.phases(),
            "backward": self[Column.BACKWARD],
            "microbatches": self[Column.MICROBATCHES],
            "bytes_sent": self[Column.BYTES].round(),
            "memory": self[Column.MEMORY],
            "gpu_use": self[Column.GPU_USE],
        }
        return [
            {name: round(float(values[rank]), 5) for name, values in columns.items()}
            for rank in range(len(self.sums))
        ]
