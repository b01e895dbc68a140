"""Gradients in flat buckets, summed over the ranks while backward still runs."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.cluster.world import World
from hvdtrain.errors import UsageError
from hvdtrain.training import fixed_point

# Each gradient starts on a 64-byte boundary, as vector kernels like.
_ALIGN = 16


class Bucket:
    def __init__(self, number: int, parameters: list[Parameter], exact: bool) -> None:
        self.name = f"gradients.{number}"
        self.parameters = parameters
        lengths = [-(-parameter.numel() // _ALIGN) * _ALIGN for parameter in parameters]
        first = parameters[0]
        self.flat = torch.zeros(sum(lengths), dtype=_sum_dtype(first), device=first.device)
        # A view has its parameter's strides, so that channels-last gradients need no reordering.
        self.views = [
            part.as_strided(parameter.shape, dense_strides(parameter))
            for parameter, part in zip(parameters, self.flat.split(lengths), strict=True)
        ]
        # In an exact run `flat` holds one microbatch at a time, and `fixed` their sum.
        self.fixed = torch.zeros_like(self.flat, dtype=torch.int64) if exact else None
        self.reset()

    def reset(self) -> None:
        self.filled = [False] * len(self.views)
        self.waiting_for = set(range(len(self.views)))
        self.folded = self.left = False
        self.handle: object = None

    def zero_unfilled(self) -> None:
        for view, filled in zip(self.views, self.filled, strict=True):
            if not filled:
                view.zero_()


class Gradients:
    """Collects a step's gradients. Its buckets depend on the model alone."""

    def __init__(
        self, named: Iterable[tuple[str, Parameter]], world: World, bucket_bytes: float, exact: bool
    ) -> None:
        self._world, self._exact = world, exact
        # Backward reaches the last parameters first.
        trained = [(name, p) for name, p in named if p.requires_grad and p.numel()][::-1]
        if not trained:
            raise UsageError("The model has no parameter to train. Leave at least one unfrozen.")
        self._names = {parameter: name for name, parameter in trained}
        groups = _grouped(list(self._names), bucket_bytes)
        self.buckets = [Bucket(number, group, exact) for number, group in enumerate(groups)]
        self.parameters = [parameter for group in groups for parameter in group]
        self._views = [view for bucket in self.buckets for view in bucket.views]
        places = [(bucket, slot) for bucket in self.buckets for slot in range(len(bucket.views))]
        self._hooks = [
            bucket.parameters[slot].register_post_accumulate_grad_hook(
                functools.partial(self._arrive, bucket, slot, index)
            )
            for index, (bucket, slot) in enumerate(places)
        ]
        self.begin_step(1, 1.0)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_step(self, microbatches: int, loss_scale: float) -> None:
        self._terms, self._loss_scale, self._sending = microbatches, loss_scale, False
        self.used = [False] * len(self.parameters)
        # One flag for each bucket of each microbatch, in an exact run.
        self.unfit: list[Tensor] = []
        for parameter in self.parameters:
            parameter.grad = None
        for bucket in self.buckets:
            bucket.reset()

    def backward(self, loss: Tensor, send: bool) -> None:
        """Add one microbatch's gradients. With `send`, each bucket leaves once it is complete."""
        self._sending = send
        (loss * self._loss_scale if self._loss_scale != 1 else loss).backward()
        self._sending = False
        for bucket in self.buckets:
            if self._exact and not bucket.left:
                self._fold(bucket)

    def send_rest(self) -> None:
        for bucket in self.buckets:
            if not bucket.left:
                self._send(bucket)

    def receive(self) -> float:
        """Wait for the sums, which land in each bucket's `flat`. Returns their scale."""
        for bucket in self.buckets:
            self._world.wait(bucket.handle)
            if bucket.fixed is not None:
                bucket.flat.copy_(bucket.fixed).mul_(1 / fixed_point.SCALE)
        return 1.0 if self._exact else self._loss_scale

    def squared_norm(self) -> Tensor:
        return torch.stack([b.flat.dot(b.flat).double() for b in self.buckets]).sum()

    def hand_over(self, used: Iterable[float]) -> None:
        """Give the sums to the optimizer. A parameter that no rank used keeps no gradient."""
        for parameter, view, uses in zip(self.parameters, self._views, used, strict=True):
            if uses:
                parameter.grad = view if view.dtype == parameter.dtype else view.to(parameter.dtype)

    def _arrive(self, bucket: Bucket, slot: int, index: int, parameter: Parameter) -> None:
        gradient, view = parameter.grad, bucket.views[slot]
        if gradient is None:
            return
        if bucket.left:
            raise UsageError(
                f"A second gradient for {self._names[parameter]} came after its bucket had left. "
                "Use activation checkpointing with use_reentrant=False, or set train.overlap=false."
            )
        if bucket.filled[slot]:
            view.add_(gradient)
        elif gradient.is_sparse:
            view.zero_().add_(gradient)
        else:
            view.copy_(gradient)
        parameter.grad = None
        bucket.filled[slot] = self.used[index] = True
        if self._sending:
            bucket.waiting_for.discard(slot)
            if not bucket.waiting_for:
                self._send(bucket)

    def _fold(self, bucket: Bucket) -> None:
        """Move a microbatch's gradients from `flat` into the whole-number sum."""
        assert bucket.fixed is not None
        if not any(bucket.filled):
            return
        bucket.zero_unfilled()
        rounded = torch.empty_like(bucket.fixed) if bucket.folded else bucket.fixed
        self.unfit.append(fixed_point.to_fixed(bucket.flat, rounded, self._terms, self._loss_scale))
        if bucket.folded:
            bucket.fixed.add_(rounded)
        bucket.folded, bucket.filled = True, [False] * len(bucket.filled)

    def _send(self, bucket: Bucket) -> None:
        if bucket.fixed is None:
            bucket.zero_unfilled()
        else:
            self._fold(bucket)
            if not bucket.folded:
                bucket.fixed.zero_()
        sums = bucket.flat if bucket.fixed is None else bucket.fixed
        bucket.handle, bucket.left = self._world.start_sum(sums, bucket.name), True


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides of a tensor without gaps that is laid out in the same order."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor).stride()


def _sum_dtype(parameter: Parameter) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _grouped(parameters: list[Parameter], bucket_bytes: float) -> list[list[Parameter]]:
    groups: list[list[Parameter]] = []
    filling: dict[torch.dtype, tuple[list[Parameter], int]] = {}
    for parameter in parameters:
        dtype = _sum_dtype(parameter)
        group, size = filling.pop(dtype, ([], 0))
        if not group:
            groups.append(group)
        group.append(parameter)
        if (size := size + parameter.numel() * dtype.itemsize) < bucket_bytes:
            filling[dtype] = (group, size)
    return groups
