"""One walk of the plan, which the loop and this rank's loader both read."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from hvdtrain.activity import PLANNING, phase
from hvdtrain.data.plan import Microbatch, Plan, Step
from hvdtrain.data.prefetcher import Prefetcher
from hvdtrain.training.assignment import Balancer
from hvdtrain.training.progress import Progress

# Measuring a microbatch's gradient, for the noise scale, costs a pass over it.
_RECORD_NORM_EVERY = 4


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

    def records_norm(self, slot: int) -> bool:
        """Is this gradient's own norm wanted? Only a rank's first is alone in its buckets."""
        return (
            self.number % _RECORD_NORM_EVERY == 0 and len(self.owners) > 1 and slot == self.slots[0]
        )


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
        left = max_steps and max(0, max_steps - progress.step)
        self._position, self._left = progress.position, left
        self._unassigned = enumerate(self.ahead(), progress.step + 1)
        # Whichever reader is ahead assigns the next step, and fills both queues.
        self._for_loop: deque[AssignedStep] = deque()
        self._for_loader: deque[Microbatch] = deque()
        self._error: Exception | None = None
        self.batches = load(self._microbatches())

    def ahead(self) -> Iterator[Step]:
        """Return a walk of its own through this job's steps."""
        return itertools.islice(self._plan.steps(self._position), self._left)

    def next_step(self) -> AssignedStep:
        if not self._for_loop:
            self._advance()
        return self._for_loop.popleft()

    def total_steps(self, progress: Progress) -> int:
        """Return the run's length in steps; an estimate where epochs differ in length."""
        return self._max_steps or progress.step + (self._plan.steps_left(progress.position) or 0)

    def _microbatches(self) -> Iterator[Microbatch]:
        while self._for_loader or self._advance():
            if self._for_loader:
                yield self._for_loader.popleft()

    def _advance(self) -> bool:
        """Assign one more step. Returns False at the end of the run."""
        if self._error:
            raise self._error  # which the loader has met first, and the loop must see too
        try:
            with phase(PLANNING, long_running=True):
                number, step = next(self._unassigned, (0, None))
        except Exception as error:
            self._error = error
            raise
        if step is None:
            return False
        owners = self.balancer.assign(len(step.microbatches))
        slots = [slot for slot, rank in enumerate(owners) if rank == self._rank]
        idle = max(Counter(owners).values()) - len(slots)
        rounds: list[int | None] = [*[None] * idle, *slots]
        self._for_loop.append(
            AssignedStep(**vars(step), number=number, owners=owners, slots=slots, rounds=rounds)
        )
        self._for_loader.extend(step.microbatches[slot] for slot in slots)
        return True
