"""Keep buffers, such as BatchNorm statistics, independent of how microbatches were assigned.

Each microbatch starts from the step's buffers. A float buffer then becomes
start + mean over the microbatches of (after - start); any other takes its value after the first.
The same holds for the pieces of a microbatch.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.training.control import Control, Totals
from hvdtrain.training.parallel import fixed_point

# Larger buffers are mostly constant tables and masks: they travel only in steps that change them.
_LARGE = 2**16

Location = tuple[str, Module, str]


class _Group:
    """Buffers of one type, handled as one flat tensor."""

    def __init__(self, number: int, locations: list[Location], exact: bool) -> None:
        self.name, self._locations = f"buffers.{number}", locations
        _, module, key = locations[0]
        self._complex = getattr(module, key).is_complex()
        live = self._live()
        self._shapes = [tensor.shape for tensor in live]
        self.large = live[0].numel() > _LARGE
        self.floating = live[0].is_floating_point()
        self._fixed = exact and self.floating
        self._start, self._start_views = self._flat_like(live)
        self._now, self._now_views = self._flat_like(live)
        at_least_fp32 = torch.promote_types(live[0].dtype, torch.float32)
        self._sum_dtype = at_least_fp32 if self.floating else torch.int64
        self.change = torch.zeros_like(self._start, dtype=torch.int64 if exact else self._sum_dtype)

    def _live(self) -> list[Tensor]:
        # Looked up each time, since a module may assign a new tensor to a buffer.
        live: list[Any] = [module._buffers[key] for _, module, key in self._locations]
        return [torch.view_as_real(each) for each in live] if self._complex else live

    def _flat_like(self, live: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        flat = live[0].new_empty(sum(tensor.numel() for tensor in live))
        parts = flat.split([tensor.numel() for tensor in live])
        return flat, [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    @torch.no_grad()
    def snapshot(self) -> None:
        torch._foreach_copy_(self._start_views, self._live())
        self.change.zero_()

    @torch.no_grad()
    def restore(self) -> None:
        torch._foreach_copy_(self._live(), self._start_views)

    @contextlib.contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        # Through .data, which autograd does not count as a change.
        live = [tensor.data for tensor in self._live()]
        _, now = self._flat_like(live)
        torch._foreach_copy_(now, live)
        torch._foreach_copy_(live, self._start_views)
        yield
        torch._foreach_copy_(live, now)

    @torch.no_grad()
    def accumulate(self, first: bool, microbatches: int, share: float) -> Tensor | None:
        """Add what a piece changed. Returns whether that was not finite, if it can be."""
        live = self._live()
        for (name, _, _), tensor, shape in zip(self._locations, live, self._shapes, strict=True):
            if tensor is None or tensor.shape != shape:
                raise UsageError(
                    f"The buffer {name} changed its shape during training, so ranks cannot agree "
                    "on it. If it is a cache, register it with persistent=False."
                )
        torch._foreach_copy_(self._now_views, live)
        if not self.floating:
            if first:
                self.change.add_(self._now.long() - self._start.long())
            return None
        change = self._now.to(self._sum_dtype) - self._base()
        # A mask may hold infinities, which have no difference.
        change.masked_fill_(self._now == self._start, 0)
        if share != 1:
            change.mul_(share)
        if not self._fixed:
            self.change.add_(change)
            return ~change.isfinite().all()
        rounded = torch.empty_like(self.change)
        overflowed = fixed_point.to_fixed(change, rounded, microbatches)
        self.change.add_(rounded)
        return overflowed

    @torch.no_grad()
    def apply(self, microbatches: int) -> None:
        if self.floating:
            mean = self.change.to(self._sum_dtype) / (
                microbatches * (fixed_point.SCALE if self._fixed else 1)
            )
            self._now.copy_(torch.where(mean == 0, self._start, self._base() + mean))
        else:
            self._now.copy_(self._start.long() + self.change)
        torch._foreach_copy_(self._live(), self._now_views)

    def _base(self) -> Tensor:
        return self._start.to(self._sum_dtype).nan_to_num(0, 0, 0)


class Buffers:
    """A model's persistent buffers. The others are caches, and each rank keeps its own."""

    def __init__(self, model: Module, world: World, exact: bool) -> None:
        self._world = world
        groups: dict[object, list[Location]] = {}
        seen = set()
        for prefix, module in model.named_modules():
            for key, tensor in module._buffers.items():
                if tensor is None or key in module._non_persistent_buffers_set:
                    continue
                if tensor.numel() and id(tensor) not in seen:
                    seen.add(id(tensor))
                    kind = id(tensor) if tensor.numel() > _LARGE else tensor.dtype
                    groups.setdefault(kind, []).append((f"{prefix}.{key}".lstrip("."), module, key))
        self._groups = [_Group(n, locations, exact) for n, locations in enumerate(groups.values())]
        self._small = [group for group in self._groups if not group.large]
        self._large = [group for group in self._groups if group.large]
        self._handles: list[object] = []

    def snapshot(self) -> None:
        for group in self._groups:
            group.snapshot()

    def restore(self) -> None:
        for group in self._groups:
            group.restore()

    def accumulate(self, slot: int, piece: int, share: float, control: Control) -> None:
        """Note what a piece has changed, and in `control` whether that cannot be used.

        `share` is that of its microbatch's examples.
        """
        self._accumulate(slot, slot == piece == 0, share, control)

    def accumulate_once(self, slot: int, control: Control) -> None:
        """Note a change that is the whole step's, and so is not averaged. One rank calls this."""
        self._accumulate(slot, True, control.microbatches, control)

    @contextlib.contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        """Restore them for a block, without spoiling a graph that has saved some."""
        with contextlib.ExitStack() as stack:
            for group in self._groups:
                stack.enter_context(group.as_at_the_start())
            yield

    def _accumulate(self, slot: int, first: bool, share: float, control: Control) -> None:
        found = (group.accumulate(first, control.microbatches, share) for group in self._groups)
        if flags := [flag for flag in found if flag is not None]:
            control.add_to_slot("non_finite_buffers", slot, torch.stack(flags).any())

    def send(self, control: Control) -> None:
        self._handles = [
            self._world.allreduce_async(group.change, group.name) for group in self._small
        ]
        control.add_device("large_buffers_changed", [group.change.any() for group in self._large])

    def receive(self) -> None:
        for handle in self._handles:
            self._world.wait(handle)

    def apply(self, totals: Totals) -> None:
        microbatches = len(totals["count"])
        for group in self._small:
            group.apply(microbatches)
        for group, changed in zip(self._large, totals["large_buffers_changed"], strict=True):
            if changed:
                self._world.wait(self._world.allreduce_async(group.change, group.name))
                group.apply(microbatches)
            else:
                group.restore()
