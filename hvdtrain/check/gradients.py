"""Parameters that ask for a gradient and never get one."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from hvdtrain.data.loader import load
from hvdtrain.data.plan import Microbatch
from hvdtrain.data.source import Source
from hvdtrain.seeding import derive, reseed
from hvdtrain.text import plural, some
from hvdtrain.training.losses import batch_loss
from hvdtrain.training.precision import autocast
from hvdtrain.training.rehearsal.stage import Stage
from hvdtrain.training.rehearsal.traces import untouched

# A layer may be used for some examples only.
_MOST_MICROBATCHES, _SECONDS = 64, 5


def unused_parameters(
    stage: Stage, names: list[str], source: Source, microbatches: Iterable[Microbatch]
) -> Iterator[str]:
    """`names` are those that the stage's loss is to train."""
    task, options, chosen_names = stage.task, stage.loader_options, set(names)
    trainable = {n: p for n, p in task.named_parameters() if p.requires_grad and n in chosen_names}
    unused, tried, end = dict(trainable), 0, time.monotonic() + _SECONDS
    chosen = itertools.islice(microbatches, _MOST_MICROBATCHES)
    with untouched(task), contextlib.closing(load(source, chosen, options, True)) as batches:
        for batch in (batch for loaded in batches for batch in loaded.batches):
            reseed(derive(options.seed, "check", tried), options.device)
            task.zero_grad()
            with autocast(stage.precision, options.device):
                loss, _ = batch_loss(task, stage.method)(batch)
            if loss.requires_grad:
                loss.backward()
            unused, tried = {n: p for n, p in unused.items() if p.grad is None}, tried + 1
            if not unused or (tried > 1 and time.monotonic() > end):
                break
    task.zero_grad()
    if unused and len(unused) == len(trainable):
        yield (
            f"No parameter gets a gradient from {stage.name}.{stage.method} in "
            f"{plural(tried, 'batch')}. Look for .item(), .detach(), torch.tensor(), argmax or "
            "no_grad on the way to the loss."
        )
    elif unused:
        what = "the loss" if stage.method == "loss" else stage.method
        yield (
            f"{some(unused, 6)} ({_count(unused)} of {_count(trainable)} values) got no gradient "
            f"in {plural(tried, 'batch')}, and so would not train. Use them in {what}, look for "
            ".detach() or no_grad after them, or freeze them with requires_grad_(False)."
        )


def _count(tensors: Mapping[str, Tensor]) -> str:
    return f"{sum(tensor.numel() for tensor in tensors.values()):,}"
