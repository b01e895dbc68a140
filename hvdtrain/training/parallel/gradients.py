"""Collect a step's gradients in their buckets, and send each while backward still runs."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.errors import UsageError
from hvdtrain.training.parallel.bucket import Bucket
from hvdtrain.training.parallel.wire import Wire


@dataclass
class BackwardPass:
    """One piece's. The lists gain a scalar for each bucket, where there is one to tell.

    With `send`, each bucket leaves once it is complete. `record_norm` is only right for a rank's
    first microbatch, while the buckets hold no other.
    """

    ends_microbatch: bool = False
    send: bool = False
    record_norm: bool = False
    squared_norms: list[Tensor] = field(default_factory=list)
    overflowed: list[Tensor] = field(default_factory=list)


class Gradients:
    """`used` tells which of `parameters` have had a gradient in this step, on this rank."""

    def __init__(
        self, buckets: list[Bucket], wire: Wire, norm_groups: Iterable[Iterable[str]] | None = None
    ) -> None:
        self.buckets, self._wire = buckets, wire
        parts = {name: part for b in buckets for name, part in zip(b.names, b.parts, strict=True)}
        self._norm_groups = [[parts[name] for name in group] for group in norm_groups or ()]
        self.parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        self._views = [view for bucket in buckets for view in bucket.views]
        places = [
            (bucket, in_bucket) for bucket in buckets for in_bucket in range(len(bucket.views))
        ]
        self._hooks = [
            bucket.parameters[in_bucket].register_post_accumulate_grad_hook(
                functools.partial(self._on_gradient, bucket, in_bucket, index)
            )
            for index, (bucket, in_bucket) in enumerate(places)
        ]
        self.begin()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        # The optimizer would go on following the last gradient of one that is frozen now.
        self.begin()

    def begin(self) -> None:
        self._pass, self.used = BackwardPass(), [False] * len(self.parameters)
        for parameter in self.parameters:
            parameter.grad = None
        for bucket in self.buckets:
            bucket.reset()

    def backward(self, loss: Tensor, this_pass: BackwardPass) -> None:
        """Add the gradients of one piece of a microbatch."""
        self._pass = this_pass
        if loss.requires_grad:
            loss.backward()
        for bucket in self.buckets if this_pass.ends_microbatch else ():
            if not bucket.sent:
                self._end_microbatch(bucket)
        self._pass = BackwardPass()

    def send_rest(self) -> None:
        """Send the buckets that wait for an unused parameter, or as zeros if there was no work."""
        for bucket in self.buckets:
            if not bucket.sent:
                self._send(bucket)

    def squared_norm(self) -> Tensor:
        flats = (
            map(torch.cat, self._norm_groups)
            if self._norm_groups
            else (b.flat for b in self.buckets)
        )
        squares = list(map(_squared_norm, flats))
        return torch.stack(squares).sum() if squares[1:] else squares[0]

    def set_grads(self, used: Iterable[float]) -> None:
        """Make the buckets the optimizer's gradients. As in PyTorch, an unused one stays None."""
        for parameter, view, uses in zip(self.parameters, self._views, used, strict=True):
            if uses:
                parameter.grad = view if view.dtype == parameter.dtype else view.to(parameter.dtype)

    def _on_gradient(
        self, bucket: Bucket, in_bucket: int, index: int, parameter: Parameter
    ) -> None:
        gradient, view = parameter.grad, bucket.views[in_bucket]
        if gradient is None:
            return
        if bucket.sent:
            raise UsageError(
                f"A second gradient for {bucket.names[in_bucket]} came after its bucket had left. "
                "Use activation checkpointing with use_reentrant=False, or set train.overlap=false."
            )
        # The first is copied, which saves zeroing the buckets in every step.
        if bucket.filled[in_bucket]:
            view.add_(gradient)
        elif gradient.is_sparse:
            view.zero_().add_(gradient)
        else:
            view.copy_(gradient)
        parameter.grad = None
        bucket.filled[in_bucket] = self.used[index] = True
        if self._pass.send:
            bucket.waiting_for.discard(in_bucket)
            if not bucket.waiting_for:
                self._end_microbatch(bucket)
                self._send(bucket)

    def _end_microbatch(self, bucket: Bucket) -> None:
        if not any(bucket.filled):
            return
        if self._pass.record_norm:
            self._pass.squared_norms.append(_squared_norm(bucket.gradients()))
        if (overflowed := self._wire.end_microbatch(bucket)) is not None:
            self._pass.overflowed.append(overflowed)

    def _send(self, bucket: Bucket) -> None:
        bucket.sent = True
        self._wire.send(bucket)


def _squared_norm(flat: Tensor) -> Tensor:
    return flat.dot(flat).double()
