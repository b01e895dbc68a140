"""Data parallelism: every rank holds the whole model, and steps with the sum of all gradients."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.activity import phase
from hvdtrain.training.control import Control, Totals
from hvdtrain.training.layout import Layout
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel.bucket import Bucket, make_buckets, partition
from hvdtrain.training.parallel.gradients import BackwardPass, Gradients
from hvdtrain.training.parallel.wire import Wire
from hvdtrain.training.selection import Selection


@dataclass(frozen=True)
class Settings:
    """With `overlap`, each bucket is sent as soon as the last backward pass has filled it.

    With `norm_megabytes`, the norm is added up as if the buckets had that size, whatever theirs.
    """

    bucket_megabytes: float
    overlap: bool
    norm_megabytes: float | None = None


class Replicated:
    def __init__(self, selection: Selection, wire: Wire, settings: Settings) -> None:
        self._selection, self._wire, self._settings = selection, wire, settings
        self.layout = Layout(wire.world)
        self._parameters = list(selection.parameters())
        self._make_buckets()

    def begin(self, control: Control, loss_scale: float) -> None:
        self._follow_freezing()
        self._control, self._loss_scale, self._send_early = control, loss_scale, False
        self._gradients.begin()
        self._wire.begin(control.microbatches, loss_scale)

    @contextlib.contextmanager
    def round(self, last: bool) -> Iterator[None]:
        self._send_early = last and self._settings.overlap
        yield
        if last:
            with phase("the gradient exchange"):
                self._gradients.send_rest()
            self._add_fields(self._control)

    def backward(self, loss: Tensor, slot: int, record_norm: bool, last_piece: bool) -> None:
        scale = self._loss_scale
        found = BackwardPass(last_piece, last_piece and self._send_early, record_norm)
        self._run_backward(loss, found)
        if found.squared_norms:
            # |s g|² = s² |g|²
            squared_norm = torch.stack(found.squared_norms).sum() / scale**2
            self._control.add_to_slot("squared_norm", slot, squared_norm)
        if found.overflowed:
            self._control.add_to_slot("overflowed", slot, torch.stack(found.overflowed).any())

    def reduce(self) -> None:
        self._wire.receive(self._control)
        self._add_norm()

    def gradient_norm(self, totals: Totals) -> float:
        (squared_norm,) = totals["sum_squared_norm"]
        if self._wire.retry_overflow(totals):
            squared_norm = self._gradients.squared_norm().item()
        return math.sqrt(squared_norm) / self._wire.remaining_loss_scale

    def update(self, optimizer: ScheduledOptimizer, totals: Totals, grad_norm: float) -> None:
        self._optimizer_step(optimizer, sum(totals["count"]), grad_norm, totals["used"])

    def end(self) -> None:
        pass

    def equalize_weights(self) -> None:
        """The replicas are always equal."""

    def prepare_save(self) -> None:
        pass

    @contextlib.contextmanager
    def weights_kept(self) -> Iterator[None]:
        self._follow_freezing()
        # Between steps the buckets are free, so this copy needs no memory.
        for _, parameter, view in self._entries():
            view.copy_(parameter.detach())
        yield
        for _, parameter, view in self._entries():
            parameter.detach().copy_(view)

    def as_if_whole(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def close(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return self._wire.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._wire.load_state_dict(state)

    def _run_backward(self, loss: Tensor, found: BackwardPass) -> None:
        self._gradients.backward(loss, self._loss_scale, found)

    def _add_norm(self) -> None:
        with phase("the gradient norm", "optimizer"):
            self._control.add_unreduced("sum_squared_norm", [self._gradients.squared_norm()])

    def _add_fields(self, control: Control) -> None:
        control.add_host("used", self._gradients.used)

    def _optimizer_step(
        self, optimizer: ScheduledOptimizer, count: float, grad_norm: float, used: Iterable[float]
    ) -> None:
        # One pass over the buckets: g = sum / (count * loss scale) * min(1, clip_norm / |g|).
        factor = 1 / (count * self._wire.remaining_loss_scale) * optimizer.clip_factor(grad_norm)
        for summed in self._sums():
            summed.mul_(factor)
            if limit := optimizer.clip_value:
                summed.clamp_(-limit, limit)
        self._step(optimizer, used)

    def _sums(self) -> list[Tensor]:
        return [bucket.own for bucket in self._gradients.buckets]

    def _step(self, optimizer: ScheduledOptimizer, used: Iterable[float]) -> None:
        self._gradients.set_grads(used)
        optimizer.step()

    def _entries(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        for bucket in self._gradients.buckets:
            yield from bucket.entries()

    def _follow_freezing(self) -> None:
        if self._requires_grad() != self._trainable:  # a hook has frozen or thawed some
            self.equalize_weights()
            self._gradients.close()
            self._make_buckets()

    def _requires_grad(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _make_buckets(self) -> None:
        self._trainable = self._requires_grad()
        for bucket in (buckets := self._new_buckets()):
            # Horovod agrees on a sum faster if its name always has the same size.
            bucket.name = f"{self._selection.name}.{bucket.name}".lstrip(".")
        self._wire.attach(buckets)
        self._gradients = Gradients(
            buckets, self._wire, self._norm_groups(), self._selection.others()
        )

    def _new_buckets(self) -> list[Bucket]:
        return make_buckets(self._selection.named_parameters(), self._settings.bucket_megabytes)

    def _norm_groups(self) -> list[dict[str, Parameter]] | None:
        """Return the parameters whose norm is added up together, unless they are the buckets."""
        megabytes = self._settings.norm_megabytes
        if not megabytes or (
            megabytes == self._settings.bucket_megabytes and not self._wire.scatters
        ):
            return None
        return partition(self._selection.named_parameters(), megabytes)
