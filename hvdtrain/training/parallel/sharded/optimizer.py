"""train.shard=optimizer: every rank holds the whole model, and updates a part of it.

A ring allreduce is a reduce-scatter and then an allgather. Here the update comes between the two,
so the allgather carries weights, and a rank keeps the optimizer's state for its own part alone.
"""

from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.activity import phase
from hvdtrain.checkpoint.shards import Split, in_memory_order
from hvdtrain.training.control import Control
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel.bucket import Bucket, bucket_spans, partition
from hvdtrain.training.parallel.replicated import Replicated, Settings
from hvdtrain.training.parallel.sharded.hook_gradients import HookGradients
from hvdtrain.training.parallel.wire import Wire
from hvdtrain.training.selection import Selection
from hvdtrain.training.strides import dense_strides

# Allgathers under way at once, so that a bucket is unpacked while it is still in the cache.
_IN_FLIGHT = 3


class SlicedOptimizer(Replicated):
    """For an optimizer that treats each element by itself. A rank updates a span of each bucket.

    With `keeps_gradients`, hooks can read them after a step.
    """

    def __init__(
        self,
        selection: Selection,
        wire: Wire,
        settings: Settings,
        for_hooks: HookGradients,
        keeps_gradients: bool,
    ) -> None:
        self._world, named = wire.world, dict(selection.named_parameters())
        # Fixed for the job, since the optimizer's state follows them. A hook may thaw the frozen.
        self._groups = partition(named.items(), settings.bucket_megabytes)
        self._groups += partition(named.items(), settings.bucket_megabytes, frozen=True)
        wire.scatters = True
        super().__init__(selection, wire, settings)
        self._splits: dict[Parameter, Split] = {}
        for group in self._groups:
            all_spans = bucket_spans(group.values(), self._world.size)
            for (name, parameter), spans in zip(group.items(), all_spans, strict=True):
                strides = None if parameter.is_contiguous() else dense_strides(parameter)
                split = Split(parameter.shape, spans, strides)
                self.layout.splits[name] = self._splits[parameter] = split
                self.layout.pieces[parameter] = Parameter(self._own_weights(parameter))
                for_hooks.add(parameter, split, self.layout.pieces[parameter])
        self._keeps_gradients, self._for_hooks = keeps_gradients, for_hooks

    def begin(self, control: Control, loss_scale: float) -> None:
        for piece in self.layout.pieces.values():
            piece.grad = None
        super().begin(control, loss_scale)

    def reduce(self) -> None:
        self._wire.receive(self._control)
        if self._settings.norm_megabytes:
            # An exact run adds up the norm as unsharded ranks do, so it needs the whole gradient.
            for handle in list(map(self._allgather, self._gradients.buckets)):
                self._world.wait(handle)
            return self._add_norm()
        with phase("the gradient norm", "optimizer"):
            parts = [bucket.own.dot(bucket.own).double() for bucket in self._gradients.buckets]
            squared_norm = torch.stack(parts).sum().view(1)
        self._world.wait(self._world.allreduce_async(squared_norm, "norm"))
        self._control.add_unreduced("sum_squared_norm", [squared_norm[0]])

    def as_if_whole(self) -> AbstractContextManager[Any]:
        return self._for_hooks.as_if_whole()

    def close(self) -> None:
        self._for_hooks.close()

    def _new_buckets(self) -> list[Bucket]:
        return [
            Bucket(number, group, self._world.rank, self._world.size)
            for number, group in enumerate(self._groups)
            if any(parameter.requires_grad for parameter in group.values())
        ]

    def _step(self, optimizer: ScheduledOptimizer, used: Iterable[float]) -> None:
        buckets = self._gradients.buckets
        parts = (part for bucket in buckets for part in bucket.parts)
        for parameter, part, uses in zip(self._gradients.parameters, parts, used, strict=True):
            # Looked up anew, since a hook may have assigned to `.data`.
            (piece := self.layout.pieces[parameter]).data = self._own_weights(parameter)
            if uses:
                piece.grad = part[self._span(parameter)].to(piece.dtype)
        optimizer.step()
        with phase("gathering the weights", "exchange"):
            self._share_weights()

    def _share_weights(self) -> None:
        """The optimizer has used the gradients, so their buckets can carry the weights."""
        under_way: deque[tuple[Bucket, Tensor | None, object]] = deque()
        for bucket in self._gradients.buckets:
            gradients = bucket.own.clone() if self._keeps_gradients else None
            for parameter, part in zip(bucket.parameters, bucket.parts, strict=True):
                part[self._span(parameter)] = self.layout.pieces[parameter].detach()
            under_way.append((bucket, gradients, self._allgather(bucket)))
            if len(under_way) == _IN_FLIGHT:
                self._receive_weights(*under_way.popleft())
        for each in under_way:
            self._receive_weights(*each)

    def _receive_weights(self, bucket: Bucket, gradients: Tensor | None, handle: object) -> None:
        self._world.wait(handle)
        for parameter, part in zip(bucket.parameters, bucket.parts, strict=True):
            weights, own = in_memory_order(parameter), self._span(parameter)
            for others in (slice(own.start), slice(own.stop, len(weights))):
                weights[others] = part[others]
        if gradients is not None:
            bucket.own.copy_(gradients)

    def _allgather(self, bucket: Bucket) -> object:
        return self._world.allgather_async(bucket.flat, bucket.own, bucket.name)

    def _span(self, parameter: Parameter) -> slice:
        return slice(*self._splits[parameter].spans[self._world.rank])

    def _own_weights(self, parameter: Parameter) -> Tensor:
        strides = self._splits[parameter].strides
        if parameter.stride() != strides if strides else not parameter.is_contiguous():
            parameter.data = self._like(parameter).copy_(parameter.detach())
        return in_memory_order(parameter)[self._span(parameter)]

    def _like(self, parameter: Parameter) -> Tensor:
        return self._splits[parameter].empty(parameter.dtype, parameter.device)
