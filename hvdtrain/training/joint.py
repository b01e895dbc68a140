"""A loss over all of a step's examples, by gradient caching (Gao et al. 2021).

Each microbatch is embedded, and its graph dropped. The loss of all ranks' rows gives a gradient for
each row. Each microbatch then runs again, and backward starts from its rows' gradients.
"""

from typing import Any

import torch
from torch import Tensor

from hvdtrain.activity import activity, phase
from hvdtrain.data.reading import LoadedBatch
from hvdtrain.errors import UsageError
from hvdtrain.text import some
from hvdtrain.training.control import Control
from hvdtrain.training.losses import JOINT, checked_loss
from hvdtrain.training.objective import Objective
from hvdtrain.training.rows import Key, Rows, gather
from hvdtrain.training.step_batches import StepBatches
from hvdtrain.training.stream import AssignedStep

# One for each of the tensors that `embed` returns, or None where there is none.
RowGradients = list[Tensor | None]


class JointObjective(Objective):
    """Its `method` is `embed`. Ranks need not make the same rounds, so weights must be whole."""

    is_local = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parameters = dict(self._task.named_parameters())

    def run(self, step: AssignedStep, batches: StepBatches, control: Control) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None  # an earlier phase's
        mine, kept = self._embed_all(step, batches, control)
        with phase("gathering the embeddings", "exchange"):
            rows, spans = gather(self._world, mine, self._device, f"rows.{self._name}")
        slots = {step.microbatches[slot].number: slot for slot in step.slots}
        gradients: RowGradients = []
        if rows:
            # Every rank has the same loss, and the one with the first rows counts it.
            gradients = self._row_gradients(rows, slots.get(min(spans)[0]), control)
        del rows

        # The last microbatch goes first, since its graph may still be there.
        numbers = list(dict.fromkeys(number for number, _ in reversed(mine)))
        if all(each is None for each in gradients):
            numbers = []
        for turn, number in enumerate(numbers, 1):
            with self._parallel.round(last=turn == len(numbers)):
                if kept:
                    self._backward(kept.pop(), gradients, spans[number, 0], slots[number], True)
                else:
                    self._replay(batches.take(slots[number]), slots[number], gradients, spans)
        if not numbers:
            with self._parallel.round(last=True):
                pass
        activity.examples = ""

    def probe(self, loaded: LoadedBatch, control: Control) -> None:
        with self._parallel.round(last=False):
            for piece in range(len(loaded.pieces)):
                rows = self._embed(loaded, 0, piece)
                zeros: RowGradients = [torch.zeros_like(each) for each in rows.tensors]
                self._backward(rows, zeros, slice(None), 0, piece == len(loaded.pieces) - 1)

    def _embed_all(
        self, step: AssignedStep, batches: StepBatches, control: Control
    ) -> tuple[dict[Key, Rows], list[Rows]]:
        """Return this rank's rows; and the last microbatch's with their graph, unless split."""
        mine, kept = {}, []
        for slot in step.slots:
            loaded = batches.take(slot)
            self._note_unreadable(loaded, slot, control)
            for piece in range(len(loaded.pieces)):
                # With autograd on, as in the replay: torch would choose other kernels without.
                try:
                    rows = self._embed(loaded, slot, piece)
                except Exception as error:
                    self._share_or_raise(error, loaded.names)
                    continue
                with phase(f"the forward pass{self._of_phase}", "forward"):
                    self._buffers.accumulate(slot, piece, loaded.share(piece), control)
                    mine[loaded.microbatch.number, piece] = rows.copied(self._device)
                if slot == step.slots[-1] and len(loaded.pieces) == 1:
                    kept.append(rows)
                del rows
        activity.examples = ""
        if names := [name for name, p in self._parameters.items() if p.grad is not None]:
            raise UsageError(
                f"{type(self._task).__name__}.embed leaves gradients in {some(names, 3)}, but may "
                "run twice for a microbatch. Use torch.autograd.grad in place of backward()."
            )
        return ({}, []) if self._error else (mine, kept)

    def _embed(self, loaded: LoadedBatch, slot: int, piece: int) -> Rows:
        with phase(f"the forward pass{self._of_phase}", "forward"):
            embedded, logged = self._forward(loaded, piece)
            rows = Rows.of(self._task, embedded, len(loaded.pieces[piece]), self._device)
        self._logged[slot, piece] = (logged, len(rows))
        return rows

    def _row_gradients(self, rows: Rows, slot: int | None, control: Control) -> RowGradients:
        """Take the loss. With a `slot`, also add its figures, buffers and parameters' gradients."""
        leaves = list(map(Tensor.requires_grad_, rows.tensors, rows.had_graph))
        # The loss may change what it gets in place, as it could the output of a layer.
        given = Rows(rows.form, [leaf.clone() for leaf in leaves]).embedded()
        scale = self._loss_scale
        with phase(f"{JOINT}{self._of_phase}", "forward"), self._buffers.as_at_the_start():
            try:
                result, logged = self._call(getattr(self._task, JOINT), given, JOINT, activity.step)
                loss, count = checked_loss(self._task, result, JOINT)
            except Exception as error:
                self._share_or_raise(error, "all of the step's")
                return []
            if loss.requires_grad:
                (loss * scale).backward()
            if slot is not None:
                self._buffers.accumulate_once(slot, control)
        with phase(f"the backward pass{self._of_phase}", "backward"):
            for parameter in self._parameters.values():
                if parameter.grad is not None:
                    parameter.grad = None if slot is None else parameter.grad / scale
            if slot is not None:
                # This takes those gradients as a microbatch of their own.
                with self._parallel.round(last=False):
                    self._parallel.backward(loss.detach(), slot, False, True)
                control.add_to_slot("loss", slot, loss.detach())
                control.add_to_slot("count", slot, count)
                self._logged[-1, 0] = (logged, count)
            # Wide, or dividing by the loss scale would undo what it is for.
            return [None if each.grad is None else _wide(each.grad) / scale for each in leaves]

    def _replay(
        self, loaded: LoadedBatch, slot: int, gradients: RowGradients, spans: dict[Key, slice]
    ) -> None:
        for piece in range(len(loaded.pieces)):
            span, last = spans[loaded.microbatch.number, piece], piece == len(loaded.pieces) - 1
            self._backward(self._embed(loaded, slot, piece), gradients, span, slot, last)

    def _backward(
        self, rows: Rows, gradients: RowGradients, span: slice, slot: int, last_piece: bool
    ) -> None:
        with phase(f"the backward pass{self._of_phase}", "backward"):
            # The gradient of sum(rows * g) for the rows is g.
            terms = [
                (tensor * gradient[span]).sum()
                for tensor, gradient in zip(rows.tensors, gradients, strict=True)
                if gradient is not None and tensor.requires_grad
            ]
            self._parallel.backward(sum(terms, torch.zeros(())), slot, False, last_piece)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
