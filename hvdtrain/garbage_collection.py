"""Garbage collection at the same point on every rank. One rank's pause is a pause for all."""

import contextlib
import gc
from collections.abc import Iterator

_FULL_EVERY = 500


@contextlib.contextmanager
def automatic_collection(on: bool) -> Iterator[None]:
    """Reading or writing a checkpoint makes many objects and no cycles, so it is off there too."""
    was_on = gc.isenabled()
    gc.enable() if on else gc.disable()
    try:
        yield
    finally:
        gc.enable() if was_on else gc.disable()


@contextlib.contextmanager
def never_collected() -> Iterator[None]:
    """For a large import, whose 200,000 objects each full collection would walk.

    No cycle that exists by the end of the block is ever freed, so no model may exist yet.
    """
    with automatic_collection(False):
        yield
        gc.freeze()


def collect_after(step: int) -> None:
    """Young objects go at every step, since a cycle among them may hold a batch's tensors."""
    gc.collect(2 if step % _FULL_EVERY == 0 else 1 if step % 10 == 0 else 0)
