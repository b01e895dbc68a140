"""What the engine asks of a plan. A plan knows nothing of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Sizes = NDArray[np.float32]
# The epoch of a set that is read once, to be scored.
EVALUATION = -1


class Microbatch(NamedTuple):
    """An example that a pass draws again is numbered index + length, index + 2 * length, ..."""

    epoch: int
    number: int
    examples: list[int]
    # In a mixture, each source counts its own passes.
    source_pass: int | None = None

    @property
    def data_epoch(self) -> int:
        """The epoch as the dataset knows it."""
        return self.epoch if self.source_pass is None else self.source_pass

    def place(self, piece: int) -> tuple[int, ...]:
        """Return what seeds one of its pieces. The first has the seed of a whole microbatch."""
        return (self.epoch, self.number, piece) if piece else (self.epoch, self.number)


@dataclass(frozen=True)
class Position:
    """Where the next step is.

    `per_step` is the microbatches in a step. `earlier` holds (per_step, steps taken) for each part
    of this epoch that ran before that changed, and `step` counts from the last change.
    """

    per_step: int
    epoch: int = 0
    step: int = 0
    earlier: tuple[tuple[int, int], ...] = ()

    def resized(self, per_step: int) -> "Position":
        if per_step == self.per_step:
            return self
        taken = ((self.per_step, self.step),) if self.step else ()
        return Position(per_step, self.epoch, 0, self.earlier + taken)


@dataclass(frozen=True)
class Step:
    """A step's microbatches, most costly first if they are shuffled, and the position after it.

    `size` adds up its examples' sizes, and `cost` does so with their padding.
    """

    microbatches: list[Microbatch]
    after: Position
    size: float = 0
    cost: float = 0
    # The epoch's microbatches in earlier steps.
    taken: int = 0

    def turn(self, slot: int) -> int:
        """Count up through an epoch, which a shuffled microbatch's own number does not."""
        number = self.microbatches[slot].number
        return self.taken + sum(each.number < number for each in self.microbatches)

    @property
    def epoch(self) -> int:
        return self.microbatches[0].epoch

    @property
    def examples(self) -> int:
        return sum(len(microbatch.examples) for microbatch in self.microbatches)

    @property
    def ends_epoch(self) -> bool:
        return self.after.epoch != self.epoch


class Plan(Protocol):
    def steps(self, position: Position) -> Iterator[Step]:
        """Yield the steps from `position` to the plan's end, if it has one."""

    def steps_left(self, position: Position) -> int | None:
        """Return how many those are, or an estimate; None if there is no end."""

    def digest(self, position: Position) -> str:
        """Return a hash of what comes next, for ranks to compare."""
