"""Tensors that are divided among the ranks, and are whole only on their way to or from a file."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hvdtrain.distributed.world import World

Span = tuple[int, int]
# MPI counts in 32 bits, and each call needs a buffer on rank 0.
_WINDOW_BYTES = 2**24


def is_dtensor(value: Any) -> bool:
    library = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(library, "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    """Return what this rank holds of a tensor, not copied and outside autograd."""
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()  # type: ignore[attr-defined]


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a flat view of a tensor that has no gaps."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


@dataclass(frozen=True)
class Split:
    """Each rank's span of a tensor's elements, in the order that `strides` gives them in memory.

    Without `strides` that is the contiguous order. Several ranks may have the same span.
    """

    shape: torch.Size
    spans: Sequence[Span]
    strides: tuple[int, ...] | None = None
    # Each rank has all of it or nothing, and in its own shape.
    is_owned: bool = False

    @classmethod
    def by_rows(cls, shape: torch.Size, places: Sequence[int]) -> "Split":
        """Divide the first dimension as FSDP2 does. The last places may get less, or nothing."""
        total, width = math.prod(shape), row_width(shape, max(places) + 1)
        return cls(shape, [(min(n * width, total), min((n + 1) * width, total)) for n in places])

    @classmethod
    def owned(cls, shape: torch.Size, holders: Sequence[bool]) -> "Split":
        return cls(shape, [(0, math.prod(shape) * holds) for holds in holders], None, True)

    def empty(self, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        whole = torch.empty(self.shape, dtype=dtype, device=device)
        return whole.as_strided(self.shape, self.strides) if self.strides else whole

    def windows(self, dtype: torch.dtype, once: bool) -> Iterator[list[slice]]:
        """Yield each rank's elements for each call. With `once`, a shared span is its first's."""
        first = {span: rank for rank, span in reversed(list(enumerate(self.spans)))}
        spans = [s if first[s] == r or not once else (0, 0) for r, s in enumerate(self.spans)]
        step = max(1, _WINDOW_BYTES // dtype.itemsize // max(1, sum(a < b for a, b in spans)))
        for offset in range(0, max(stop - start for start, stop in spans), step):
            yield [slice(min(a + offset, b), min(a + offset + step, b)) for a, b in spans]


def row_width(shape: torch.Size, parts: int) -> int:
    """Return the elements in each of a tensor's equal parts, with the padding."""
    return -(-shape[0] // parts) * math.prod(shape[1:])


def own_rows(whole: Tensor, place: int, parts: int) -> Tensor:
    """Return a view of one of those parts, without the padding."""
    rows = -(-len(whole) // parts)
    return whole.detach()[place * rows :][:rows]


@dataclass(eq=False)
class Shard:
    """Stands for a whole tensor in a state. `part` is flat, and is this rank's live span of it.

    Both methods are collectives.
    """

    split: Split
    part: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.split.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.part.dtype

    @property
    def is_cpu(self) -> bool:
        return self.part.is_cpu

    def gather(self, world: World) -> Tensor | None:
        """Return the whole tensor on rank 0, in host memory."""
        whole = self.split.empty(self.dtype) if world.rank == 0 else None
        for window in self.split.windows(self.dtype, once=True):
            mine = self._own(window, world).cpu()
            received = world.alltoall(mine, [len(mine)] + [0] * (world.size - 1))
            if whole is not None:
                parts = received.split([each.stop - each.start for each in window])
                for where, part in zip(window, parts, strict=True):
                    in_memory_order(whole)[where] = part
        return whole

    def fill(self, world: World, whole: Tensor | None) -> None:
        """Overwrite every rank's part with its span of rank 0's `whole`."""
        flat = torch.empty(0, dtype=self.dtype)
        if whole is not None and world.rank == 0:
            flat = whole.reshape(-1)
            if self.split.strides:
                flat = in_memory_order(self.split.empty(self.dtype).copy_(whole))
        for window in self.split.windows(self.dtype, once=False):
            parts = [flat[where].to(self.dtype) for where in window]
            received = world.alltoall(torch.cat(parts), list(map(len, parts)))
            self._own(window, world).copy_(received)

    def _own(self, window: list[slice], world: World) -> Tensor:
        where, start = window[world.rank], self.split.spans[world.rank][0]
        return self.part[max(where.start - start, 0) :][: where.stop - where.start]
