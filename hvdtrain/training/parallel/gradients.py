"""Collect a step's gradients in their buckets, and send each while backward still runs."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Parameter

from hvdtrain.activity import activity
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
    """`used` tells which of `parameters` have had a gradient in this step, on this rank.

    `others` are the model's parameters that are another phase's, and get no gradient from this.
    """

    def __init__(
        self,
        buckets: list[Bucket],
        wire: Wire,
        norm_groups: Iterable[Iterable[str]] | None = None,
        others: Sequence[Parameter] = (),
    ) -> None:
        self.buckets, self._wire = buckets, wire
        parts = {name: part for b in buckets for name, part in zip(b.names, b.parts, strict=True)}
        self._norm_groups = [[parts[name] for name in group] for group in norm_groups or ()]
        self.parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        self._others = others
        self._views = [view for bucket in buckets for view in bucket.views]
        self._places = [(bucket, n) for bucket in buckets for n in range(len(bucket.views))]
        # Weakly: the collector cannot see through these hooks, and would never free the model.
        this = weakref.ref(self)
        self._hooks = [
            each.register_post_accumulate_grad_hook(functools.partial(_on_gradient, this, index))
            for index, each in enumerate(self.parameters)
            if each.requires_grad
        ]
        self.begin()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        # The optimizer would go on following the last gradient of one that is frozen now.
        self.begin()

    def begin(self) -> None:
        self._pass: BackwardPass | None = None
        self.used = [False] * len(self.parameters)
        self._left_by_task: set[int] = set()
        for parameter in self.parameters:
            parameter.grad = None
        for bucket in self.buckets:
            bucket.reset()

    def backward(self, loss: Tensor, scale: float, this_pass: BackwardPass) -> None:
        """Add the gradients of one piece of a microbatch, times `scale`.

        As in a plain loop, those of a task's own backward() count too, unless it has zeroed them.
        """
        self._pass, left, self._left_by_task = this_pass, sorted(self._left_by_task), set()
        for index in left:
            if (gradient := self.parameters[index].grad) is not None:
                gradient.detach().mul_(scale)
        if loss.requires_grad:
            self._backpropagate(loss * scale if scale != 1 else loss)
        for index in left:
            self._on_gradient(index, self.parameters[index])
        for bucket in self.buckets if this_pass.ends_microbatch else ():
            if not bucket.sent:
                self._end_microbatch(bucket, this_pass)
        self._pass = None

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

    def _backpropagate(self, loss: Tensor) -> None:
        if not self._others:
            loss.backward()
        elif not _has_custom_function(loss):
            loss.backward(inputs=[p for p in self.parameters if p.requires_grad])
        else:
            # It may hide parameters, as reentrant checkpointing does, and `inputs` would skip it.
            theirs = [parameter.grad for parameter in self._others]
            for parameter in self._others:
                parameter.grad = None
            loss.backward()
            for parameter, gradient in zip(self._others, theirs, strict=True):
                parameter.grad = gradient

    def _on_gradient(self, index: int, parameter: Parameter) -> None:
        if self._pass is None:
            self._left_by_task.add(index)
            return
        bucket, in_bucket = self._places[index]
        view, gradient = self._views[index], parameter.grad
        if gradient is None:
            return
        if bucket.sent:
            raise UsageError(
                f"A second gradient for {bucket.names[in_bucket]} came after its allreduce had "
                "started. Use activation checkpointing with use_reentrant=False, or set "
                "train.overlap=false."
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
        if activity.gradient_ready:
            activity.gradient_ready(view.nbytes)
        if self._pass.send:
            bucket.waiting_for.discard(in_bucket)
            if not bucket.waiting_for:
                self._end_microbatch(bucket, self._pass)
                self._send(bucket)

    def _end_microbatch(self, bucket: Bucket, this_pass: BackwardPass) -> None:
        if not any(bucket.filled):
            return
        if this_pass.record_norm:
            this_pass.squared_norms.append(_squared_norm(bucket.gradients()))
        if (overflowed := self._wire.end_microbatch(bucket)) is not None:
            this_pass.overflowed.append(overflowed)

    def _send(self, bucket: Bucket) -> None:
        bucket.sent = True
        self._wire.send(bucket)


def _on_gradient(owner: "weakref.ref[Gradients]", index: int, parameter: Parameter) -> None:
    if gradients := owner():
        gradients._on_gradient(index, parameter)


def _has_custom_function(loss: Tensor) -> bool:
    seen, waiting = set(), [loss.grad_fn] if loss.grad_fn else []
    while waiting:
        if isinstance(node := waiting.pop(), BackwardCFunction):
            return True
        for following, _ in node.next_functions:
            if following and following not in seen:
                seen.add(following)
                waiting.append(following)
    return False


def _squared_norm(flat: Tensor) -> Tensor:
    return flat.dot(flat).double()
