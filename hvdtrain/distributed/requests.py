"""Collectives that one rank may want while the others are somewhere else.

Ranks compare their requests first, and then all run the most urgent one, wanted or not. So a rank
may skip a layer, generate for longer or have no work, and none waits for a call that never comes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from hvdtrain.distributed.world import World


@dataclass(frozen=True)
class Request:
    """`site` is where it was made, if only ranks at the same line should share it."""

    kind: str
    number: int
    site: str = ""
    # The least comes first, so that a rank which is behind catches up. In a tie, the lowest rank's.
    order: tuple[int, ...] = field(default=(), compare=False)


class OutOfStep(BaseException):
    """A rank has missed a collective that the others are in, so no caller may carry on."""


class Requests:
    """`serve` takes part in a collective for another rank's sake.

    A rank that wants none serves the others when it reaches `world.allgather`.
    """

    def __init__(self, world: World, serve: Callable[[Request], object], on_host: bool) -> None:
        self._world, self._serve = world, serve
        self._exchange = world.exchange_on_host if on_host else world.exchange
        world.before_allgather = self.settle

    def ask(self, request: Request | None) -> bool:
        """Return once the others are ready for `request`, and whether all of them made it too."""
        while True:
            made = self._exchange(request)
            first = min(filter(None, made), key=lambda each: each.order, default=None)
            if first == request:
                return all(each == request for each in made)
            assert first
            try:
                self._serve(first)
            except Exception as error:
                raise OutOfStep(str(error)) from error

    def settle(self) -> None:
        """Serve the other ranks until none has a request."""
        self.ask(None)

    def close(self) -> None:
        self._world.before_allgather = None
