"""One walk of the plan, which the loop and this rank's loader both read."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from hvdtrain.data.plan import Microbatch, Plan, Step
from hvdtrain.data.prefetcher import Prefetcher
from hvdtrain.training.assignment import Balancer
from hvdtrain.training.progress import Progress

# Measuring a microbatch's gradient, for the noise scale, costs a pass over it.
_MEASURE_EVERY = 4


@dataclass(frozen=True, kw_only=True)
class AssignedStep(Step):
    """A step of the plan with its ranks. A slot is a position in `microbatches`."""

    # Counted from 1.
    number: int
    # The rank of each slot.
    owners: list[int]
    # This rank's slots.
    slots: list[int]
    # The busiest rank has a slot in every round. This one's come last, after a None for each round
    # that it sits out, so that its last backward pass is in the last round.
    rounds: list[int | None]

    def measures(self, slot: int) -> bool:
        """Is this gradient's own norm wanted? Only a rank's first is alone in its buckets."""
        return self.number % _MEASURE_EVERY == 0 and len(self.owners) > 1 and slot == self.slots[0]


class StepStream:
    """The run's steps from `progress` on. `load` turns this rank's microbatches into batches."""

    def __init__(
        self,
        plan: Plan,
        max_steps: int | None,
        progress: Progress,
        balancer: Balancer,
        rank: int,
        load: Callable[[Iterable[Microbatch]], Prefetcher],
    ) -> None:
        self._plan, self._max_steps, self._rank, self.balancer = plan, max_steps, rank, balancer
        steps = itertools.islice(
            plan.steps(progress.position), max_steps and max(0, max_steps - progress.step)
        )
        self._steps, ahead = map(_raising, itertools.tee(self._assigned(steps, progress.step + 1)))
        self.batches = load(step.microbatches[slot] for step in ahead for slot in step.slots)

    def next_step(self) -> AssignedStep:
        return next(self._steps)

    def total_steps(self, progress: Progress) -> int:
        """Return the run's length in steps; an estimate where epochs differ in length."""
        return self._max_steps or progress.step + (self._plan.steps_left(progress.position) or 0)

    def _assigned(self, steps: Iterator[Step], first: int) -> Iterator[AssignedStep | Exception]:
        try:
            for number, step in enumerate(steps, first):
                owners = self.balancer.assign(len(step.microbatches))
                slots = [slot for slot, rank in enumerate(owners) if rank == self._rank]
                idle = max(Counter(owners).values()) - len(slots)
                rounds: list[int | None] = [*[None] * idle, *slots]
                yield AssignedStep(
                    **vars(step), number=number, owners=owners, slots=slots, rounds=rounds
                )
        except Exception as error:
            yield error  # raised here, only the reader that came first would see it


def _raising(steps: Iterator[AssignedStep | Exception]) -> Iterator[AssignedStep]:
    for step in steps:
        if isinstance(step, Exception):
            raise step
        yield step
