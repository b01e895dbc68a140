"""train.shard=weights: a rank holds a part of the weights, gradients and optimizer state.

What FSDP2 cannot shard, such as a scalar, stays whole and goes through buckets as ever.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.activity import phase
from hvdtrain.checkpoint.shards import Split, local, own_rows, row_width
from hvdtrain.training.control import Control, Totals
from hvdtrain.training.optim.optimizer import ScheduledOptimizer
from hvdtrain.training.parallel.bucket import Bucket, make_buckets, partition
from hvdtrain.training.parallel.gradients import BackwardPass
from hvdtrain.training.parallel.replicated import Replicated, Settings
from hvdtrain.training.parallel.sharded.model import ShardedModel
from hvdtrain.training.parallel.sharded.owners import assign_owners, placeholder
from hvdtrain.training.parallel.sharded.unit import padded
from hvdtrain.training.parallel.wire import Wire
from hvdtrain.training.selection import Selection
from hvdtrain.training.strides import dense_strides


class ShardedWeights(Replicated):
    """With `by_owner`, the optimizer gets whole tensors, each on one rank of a group."""

    def __init__(self, model: ShardedModel, wire: Wire, settings: Settings, by_owner: bool) -> None:
        self._model, self._group = model, model.group
        self._units = [unit for unit in model.units if unit.parameters]
        super().__init__(Selection(model.task), wire, settings)
        layout, places = self.layout, self._group.places
        layout.places, layout.strides, layout.has_owners = places, model.strides, by_owner
        named = {name: p for name, p in model.task.named_parameters() if p in model.numbers}
        owners = assign_owners(named, self._group.size) if by_owner else {}
        self._owners = {named[name]: owner for name, owner in owners.items()}
        for name, parameter in named.items():
            if by_owner:
                layout.splits[name] = Split.owned(
                    parameter.shape, [n == owners[name] for n in places]
                )
            else:
                layout.splits[name] = Split.by_rows(parameter.shape, places)
                layout.pieces[parameter] = Parameter(local(parameter).view(-1))
        for parameter in self._owners:
            whole = self._to_owner(parameter, local(parameter))
            layout.pieces[parameter] = (
                placeholder(local(parameter)) if whole is None else Parameter(whole)
            )

    def begin(self, control: Control, loss_scale: float) -> None:
        super().begin(control, loss_scale)
        passes, self._model.gradients = self._model.passes, {}
        passes.microbatches, passes.loss_scale = control.microbatches, loss_scale
        self._is_first_piece = True
        for piece in self.layout.pieces.values():
            piece.grad = None
        for unit in self._units:
            unit.begin()

    @contextlib.contextmanager
    def round(self, last: bool) -> Iterator[None]:
        with super().round(last):
            self._model.backward_follows = True
            try:
                yield
            finally:
                self._model.backward_follows = False
            if last:
                with phase("the gradient exchange", "exchange"):
                    self._finish_sums()

    def backward(self, loss: Tensor, slot: int, record_norm: bool, last_piece: bool) -> None:
        # A piece's gradient leaves at once, so only a whole microbatch's norm can be known.
        record_norm &= self._is_first_piece and last_piece
        self._is_first_piece = last_piece
        super().backward(loss, slot, record_norm, last_piece)

    def reduce(self) -> None:
        self._wire.receive(self._control)
        if self._gradients.buckets and not self._settings.norm_megabytes:
            self._add_norm()

    def gradient_norm(self, totals: Totals) -> float:
        if self._settings.norm_megabytes:
            return math.sqrt(self._exact_squared_norm(self._settings.norm_megabytes))
        squared_norm = sum(totals["shards_squared_norm"] + totals.get("sum_squared_norm", []))
        return math.sqrt(squared_norm) / self._wire.remaining_loss_scale

    def update(self, optimizer: ScheduledOptimizer, totals: Totals, grad_norm: float) -> None:
        parameters = (parameter for unit in self._units for parameter in unit.parameters)
        used = {p for p, uses in zip(parameters, totals["shards_used"], strict=True) if uses}
        self._model.gradients = {p: part for p, part in self._parts().items() if p in used}
        super().update(optimizer, totals, grad_norm)

    def as_if_whole(self) -> AbstractContextManager[Any]:
        return self._model.as_if_whole()

    @contextlib.contextmanager
    def weights_kept(self) -> Iterator[None]:
        shards = list(map(local, self._model.parameters))
        for unit in self._units:
            unit.begin()  # which frees the room for these copies
        originals = [shard.clone() for shard in shards]
        self._model.rehearsing = True
        with super().weights_kept():
            yield
        self._model.rehearsing = False
        for shard, original in zip(shards, originals, strict=True):
            shard.copy_(original)

    def _new_buckets(self) -> list[Bucket]:
        whole = [
            (n, p) for n, p in self._selection.named_parameters() if p not in self._model.numbers
        ]
        is_trained = any(p.requires_grad and p.numel() for _, p in whole)
        return make_buckets(whole, self._settings.bucket_megabytes) if is_trained else []

    def _norm_groups(self) -> None:
        return None

    def _run_backward(self, loss: Tensor, found: BackwardPass) -> None:
        self._model.passes.backward = found
        try:
            self._model.begin_backward(loss)
            super()._run_backward(loss, found)
        except BaseException:
            self._model.abandon_pass()
            raise
        finally:
            self._model.passes.backward = None
        self._model.end_backward()

    def _finish_sums(self) -> None:
        self._model.settle()
        for unit in self._units:
            if unit.trained:
                self._group.sum_over_copies(unit.total())
            unit.decode()
        self._group.finish()

    def _add_fields(self, control: Control) -> None:
        super()._add_fields(control)
        control.add_host("shards_used", [uses for unit in self._units for uses in unit.used])
        if not self._settings.norm_megabytes:
            with phase("the gradient norm", "optimizer"):
                sums = [unit.total() for unit in self._units if unit.trained]
                squares = [each.dot(each).double() / self._group.copies for each in sums]
                control.add_device("shards_squared_norm", squares)

    def _parts(self) -> dict[Parameter, Tensor]:
        """Return this rank's part of each gradient, without the padding."""
        found = {p: part for u in self._units if u.trained for p, part in u.gradients().items()}
        return {p: part[: local(p).numel()] for p, part in found.items()}

    def _exact_squared_norm(self, megabytes: float) -> float:
        """Add it up as unsharded ranks do: over the same tensors, with the same layout."""
        parts, squares, group = self._parts(), [], self._group
        views = {parameter: view for _, parameter, view in self._entries()}
        for named in partition(self._selection.named_parameters(), megabytes):
            like = {n: self._as_unsharded(p) for n, p in named.items()}
            bucket = Bucket(0, like, device=group.device)
            for parameter, view in zip(named.values(), bucket.views, strict=True):
                if parameter in parts:
                    rows = own_rows(view, group.place, group.size)
                    rows.copy_(parts[parameter].view(rows.shape))
                elif group.place == 0:
                    view.copy_(views[parameter])
            with phase("the gradient exchange", "exchange"):
                group.allreduce(bucket.flat)  # each element is added to zeros alone
            squares.append(bucket.flat.dot(bucket.flat).double())
        return torch.stack(squares).sum().item()

    def _as_unsharded(self, parameter: Parameter) -> Any:
        meta = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        if parameter not in self._model.numbers:
            return meta.as_strided(meta.shape, dense_strides(parameter))
        return meta.as_strided(meta.shape, self._model.strides.get(parameter, meta.stride()))

    def _sums(self) -> list[Tensor]:
        return [*super()._sums(), *(unit.total() for unit in self._units if unit.trained)]

    def _step(self, optimizer: ScheduledOptimizer, used: Iterable[float]) -> None:
        gradients, pieces = self._model.gradients, self.layout.pieces
        if not self._owners:
            for parameter, gradient in gradients.items():
                pieces[parameter].grad = gradient.to(parameter.dtype)
            return super()._step(optimizer, used)
        with phase("gathering whole tensors for the optimizer", "exchange"):
            for parameter, part in gradients.items():
                weights = self._to_owner(parameter, local(parameter))
                whole = self._to_owner(parameter, part.to(parameter.dtype))
                if weights is not None:
                    pieces[parameter].data, pieces[parameter].grad = weights, whole
        super()._step(optimizer, used)
        with phase("gathering whole tensors for the optimizer", "exchange"):
            for parameter in gradients:
                self._from_owner(parameter)

    def _to_owner(self, parameter: Parameter, part: Tensor) -> Tensor | None:
        part = padded(part.view(-1), row_width(parameter.shape, self._group.size))
        whole = self._group.gather(part, self._owners[parameter])
        return None if whole is None else whole[: parameter.numel()].view(parameter.shape)

    def _from_owner(self, parameter: Parameter) -> None:
        group, piece, own = self._group, self.layout.pieces[parameter], local(parameter).view(-1)
        part, owner = own.new_empty(row_width(parameter.shape, group.size)), self._owners[parameter]
        whole = (
            padded(piece.detach().reshape(-1), len(part) * group.size) if piece.numel() else None
        )
        group.scatter(part, whole, owner)
        own.copy_(part[: len(own)])
        piece.grad = None
