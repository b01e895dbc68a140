"""The ranks of a job, behind one small interface. This base class is the world of one."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hvdtrain.distributed.advice import gpu_fault, with_advice
from hvdtrain.errors import JobError
from hvdtrain.text import clipped, name_ranks

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class SharedError(JobError):
    """An error that every rank raises alike, so that one can report it and all can leave."""


class LinkError(RuntimeError):
    """A collective of torch.distributed has failed, most often because another rank has."""


class World:
    """Every rank must make the same calls, with the same names."""

    rank = 0
    size = 1
    local_rank = 0
    transport = "none"
    has_nccl = False
    has_timeline = False
    # What a ring makes this rank send, for all its sums so far.
    bytes_sent = 0.0
    # Except on rank 0: this rank's address and rank 0's, on a network that joins them.
    route: tuple[str, str] | None = None
    # Runs before each `allgather`; see `Requests`.
    before_allgather: Callable[[], None] | None = None

    def __init__(self) -> None:
        self.hosts = self.allgather(socket.gethostname())

    def connect(self) -> None:
        """Start what carries tensors. `allgather` works before this, to report a failure."""

    def allreduce_async(self, tensor: "Tensor", name: str) -> object:
        """Begin to sum `tensor` over the ranks, in place. Returns a handle for `wait`."""
        return None

    def reducescatter_async(self, tensor: "Tensor", name: str) -> object:
        """Begin to sum a flat `tensor` in place. Only this rank's equal share gets its sum."""
        return None

    def allgather_async(self, whole: "Tensor", part: "Tensor", name: str) -> object:
        """Begin to join the ranks' flat parts, of any lengths. `part` may lie in `whole`."""
        whole.copy_(part)
        return None

    def is_done(self, handle: object) -> bool:
        """Would `wait` return at once? It must be called all the same."""
        return True

    def wait(self, handle: object) -> None:
        pass

    def alltoall(self, tensor: "Tensor", lengths: list[int]) -> "Tensor":
        """Send each rank its length of a flat host tensor. Returns what came, in rank order."""
        return tensor

    def broadcast(self, tensor: "Tensor", name: str) -> None:
        """Overwrite a contiguous `tensor` with rank 0's."""

    def allgather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        if self.before_allgather:
            self.before_allgather()
        return self.exchange(value)

    def exchange(self, value: T) -> list[T]:
        """This is `allgather` without `before_allgather`."""
        return [value]

    def exchange_on_host(self, value: T) -> list[T]:
        """The same among this host's ranks, if the transport can leave the others out."""
        return self.exchange(value)

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's value."""
        return self.allgather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def record_timeline(self, file: Path | None) -> None:
        """On rank 0, start writing Horovod's timeline to a file, or with None stop."""

    def close(self) -> None:
        pass

    def name(self, *ranks: int) -> str:
        return name_ranks(ranks, self.hosts)

    @contextlib.contextmanager
    def fail_together(self, kind: type[SharedError] = SharedError) -> Iterator[None]:
        """Run a block, with no collective in it; if any rank fails, all raise one `SharedError`."""
        failure = None
        try:
            yield
        except JobError as error:
            failure = (clipped(str(error)), error.exit_status)
        except Exception as error:
            if gpu_fault():
                raise  # for the watchdog: NCCL cannot be shut down in order any more
            error = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
            failure = (with_advice(error), 1)
        failed: dict[tuple[str, int], list[int]] = {}
        for rank, outcome in enumerate(self.allgather(failure)):
            if outcome:
                failed.setdefault(outcome, []).append(rank)
        if failed:
            messages = [
                message if len(ranks) == self.size else f"On {self.name(*ranks)}: {message}"
                for (message, _), ranks in failed.items()
            ]
            raise kind("\n".join(messages[:4]), max(status for _, status in failed))
