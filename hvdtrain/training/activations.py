"""Measure the memory that a microbatch keeps for its backward pass, on a few of its examples."""

from typing import Any

import torch
from torch import Tensor

from hvdtrain.data.plan import Microbatch
from hvdtrain.data.source import Source
from hvdtrain.training.losses import batch_loss
from hvdtrain.training.precision import autocast
from hvdtrain.training.rehearsal.stage import Stage

# BatchNorm needs two.
_FEWER, _MORE = 2, 4


def activation_bytes(stage: Stage, source: Source, microbatch: Microbatch, split: int) -> float:
    """Extend the line through two small batches, since casts of the weights do not grow."""
    examples = list(microbatch.examples)
    count = -(-len(examples) // split)
    groups = [examples[:count]] if count <= _MORE else [examples[:_FEWER], examples[:_MORE]]
    fewer, *more = (_kept(stage, batch) for batch in stage.batches(source, 0, groups))
    return fewer + max(more[0] - fewer, 0) * (count - _FEWER) / (_MORE - _FEWER) if more else fewer


def _kept(stage: Stage, batch: Any) -> int:
    own = {each.untyped_storage().data_ptr() for each in stage.task.parameters()}
    kept: dict[int, Any] = {}
    if callable(reference := getattr(stage.task, "reference_rows", None)):
        with torch.no_grad():
            batch = batch, torch.as_tensor(reference(batch))

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with hooks, autocast(stage.precision, stage.loader_options.device):
        batch_loss(stage.task, stage.method)(batch)
    sizes = [storage.nbytes() for address, storage in kept.items() if address not in own]
    # Backward holds the gradients of an operation's input and output, such as the logits.
    return sum(sizes) + 2 * max(sizes, default=0)
