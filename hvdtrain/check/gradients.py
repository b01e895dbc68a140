"""Parameters that ask for a gradient and never get one."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor
from torch.nn import Parameter

from hvdtrain.data.loader import load
from hvdtrain.data.plan import Microbatch, Plan, Position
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
    phases: list[tuple[Stage, list[str]]], source: Source, plan: Plan
) -> Iterator[str]:
    """Each phase comes with its parameters' names. It is enough that one phase trains them."""
    named = {n: p for n, p in phases[0][0].task.named_parameters() if p.requires_grad}
    trainable = {n: named[n] for _, names in phases for n in names if n in named}
    unused, tried = dict(trainable), 0
    for stage, names in phases:
        own = {name: named[name] for name in names if name in named}
        firsts = (step.microbatches[0] for step in plan.steps(Position(1)))
        left, tried = _without_gradient(stage, own, source, firsts)
        if is_idle := bool(own) and len(left) == len(own):
            yield (
                f"No parameter gets a gradient from {stage.name}.{stage.method} in "
                f"{plural(tried, 'batch')}. Look for .item(), .detach(), torch.tensor(), argmax or "
                "no_grad on the way to the loss."
            )
        unused = {n: p for n, p in unused.items() if n not in own or (n in left and not is_idle)}
    if unused:
        yield (
            f"{some(unused, 6)} ({_count(unused)} of {_count(trainable)} values) got no gradient "
            f"in {plural(tried, 'batch')}, and so would not train. Use them in the loss, look for "
            ".detach() or no_grad after them, or freeze them with requires_grad_(False)."
            if len(phases) == 1
            else f"{some(unused, 6)} got no gradient from any phase that lists them, and so would "
            "not train. Check each phase's params, and look for .detach() or no_grad after them."
        )


def _without_gradient(
    stage: Stage, unused: dict[str, Parameter], source: Source, microbatches: Iterable[Microbatch]
) -> tuple[dict[str, Parameter], int]:
    """Return those that stay unused, and the number of batches tried."""
    task, options = stage.task, stage.loader_options
    tried, end = 0, time.monotonic() + _SECONDS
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
    return unused, tried


def _count(tensors: Mapping[str, Tensor]) -> str:
    return f"{sum(tensor.numel() for tensor in tensors.values()):,}"
