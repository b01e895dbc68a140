"""Collect a step's gradients in their buckets, and send each while backward still runs."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.errors import UsageError
from hvdtrain.training.parallel import fixed_point
from hvdtrain.training.parallel.bucket import Bucket


class Gradients:
    def __init__(self, buckets: list[Bucket], send: Callable[[Bucket], None]) -> None:
        self.buckets, self._hand_on, self._exact = buckets, send, buckets[0].fixed is not None
        self.parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        self._views = [view for bucket in buckets for view in bucket.views]
        places = [(bucket, slot) for bucket in buckets for slot in range(len(bucket.views))]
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
        # The optimizer would go on following the last gradient of one that is frozen now.
        for parameter in self.parameters:
            parameter.grad = None

    def begin_step(self, microbatches: int, loss_scale: float) -> None:
        self._terms, self._loss_scale, self._sending = microbatches, loss_scale, False
        self._squares: list[Tensor] | None = None
        self.used = [False] * len(self.parameters)
        # One flag for each bucket of each microbatch, in an exact run.
        self.overflowed: list[Tensor] = []
        for parameter in self.parameters:
            parameter.grad = None
        for bucket in self.buckets:
            bucket.reset()

    def backward(self, loss: Tensor, send: bool, measure: bool) -> Tensor | None:
        """Add one microbatch's gradients. With `send`, each bucket leaves once it is complete.

        With `measure`, for a rank's first microbatch, returns their squared norm.
        """
        self._sending, self._squares = send, [] if measure else None
        (loss * self._loss_scale if self._loss_scale != 1 else loss).backward()
        for bucket in self.buckets:
            if not bucket.sent:
                self._seal(bucket)
        squares, self._sending, self._squares = self._squares, False, None
        return torch.stack(squares).sum() / self._loss_scale**2 if squares else None

    def send_rest(self) -> None:
        for bucket in self.buckets:
            if not bucket.sent:
                self._send(bucket)

    def settle(self) -> float:
        """Put the received sums in each bucket's `flat`. Returns their scale."""
        for bucket in self.buckets:
            if bucket.fixed is not None:
                bucket.flat.copy_(bucket.fixed).mul_(1 / fixed_point.SCALE)
        return 1.0 if self._exact else self._loss_scale

    def squared_norm(self) -> Tensor:
        squares = [bucket.square() for bucket in self.buckets]
        return torch.stack(squares).sum() if squares[1:] else squares[0]

    def hand_over(self, used: Iterable[float]) -> None:
        """Give the sums to the optimizer. A parameter that no rank used keeps no gradient."""
        for parameter, view, uses in zip(self.parameters, self._views, used, strict=True):
            if uses:
                parameter.grad = view if view.dtype == parameter.dtype else view.to(parameter.dtype)

    def _arrive(self, bucket: Bucket, slot: int, index: int, parameter: Parameter) -> None:
        gradient, view = parameter.grad, bucket.views[slot]
        if gradient is None:
            return
        if bucket.sent:
            raise UsageError(
                f"A second gradient for {bucket.names[slot]} came after its bucket had left. "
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
                self._seal(bucket)
                self._send(bucket)

    def _seal(self, bucket: Bucket) -> None:
        """End a microbatch: measure it, and in an exact run move it into the whole-number sum."""
        if not any(bucket.filled) or (bucket.fixed is None and self._squares is None):
            return
        bucket.zero_unfilled()
        if self._squares is not None:
            self._squares.append(bucket.square())
        if bucket.fixed is None:
            return
        rounded = torch.empty_like(bucket.fixed) if bucket.folded else bucket.fixed
        self.overflowed.append(
            fixed_point.to_fixed(bucket.flat, rounded, self._terms, self._loss_scale)
        )
        if bucket.folded:
            bucket.fixed.add_(rounded)
        bucket.folded, bucket.filled = True, [False] * len(bucket.filled)

    def _send(self, bucket: Bucket) -> None:
        if bucket.fixed is None:
            bucket.zero_unfilled()
        elif not bucket.folded:
            bucket.fixed.zero_()
        bucket.sent = True
        self._hand_on(bucket)
