"""Notice a loss that is a mean where a sum is due, from its graph, with no extra forward pass."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hvdtrain.task import Task

log = logging.getLogger(__name__)

_MEAN = 1  # at::Reduction::Mean
_LINEAR = ("Add", "Sub", "Rsub", "Neg", "View", "Reshape", "Squeeze", "ToCopy", "Clone", "Alias")


def warn_if_loss_is_averaged(
    task: Task, loss: Tensor, count: float | Tensor, examples: int
) -> None:
    # A count of 1 for several examples goes with a mean just as often.
    if is_mean(loss, float(count) if count > 1 else examples):
        log.warning(
            f"{type(task).__name__}.loss seems to return a mean, where a sum is due: the engine "
            "divides by the count itself, so gradients come out too small or wrongly weighted. "
            "Use reduction='sum', or multiply the mean by the count."
        )


def is_mean(loss: Tensor, count: float) -> bool:
    """Does every term of `loss` weigh each of `count` things by about 1/count, and not by 1?"""
    weights = list(_weights(loss.grad_fn, 1.0, count, depth=0))
    return count >= 2 and bool(weights) and all(_like_mean(*term, count) for term in weights)


def _like_mean(kind: str, factor: float, count: float) -> bool:
    if kind == "mean":
        return factor < count**0.5
    # Label smoothing divides a sum by the count and then weighs it.
    return kind == "divided" or (kind == "sum" and abs(factor * count - 1) < 1e-3)


def _weights(node: Any, factor: float, count: float, depth: int) -> Iterator[tuple[str, float]]:
    """Yield the reductions that the loss adds up, each with its constant factor."""
    if node is None:
        return
    name = node.name().rsplit("::", 1)[-1].partition("Backward")[0]
    inputs = [source for source, _ in node.next_functions]
    if name == "Mean" or getattr(node, "_saved_reduction", None) == _MEAN:
        yield "mean", factor
    elif name == "Sum" or hasattr(node, "_saved_reduction"):
        yield "sum", factor
    elif depth < 12 and name in _LINEAR:
        for source in inputs:
            yield from _weights(source, factor, count, depth + 1)
    elif depth < 12 and name in ("Mul", "Div") and (scale := _constant(node, name, inputs)):
        divided = factor <= 1 and abs(scale * count - 1) < 1e-3
        for kind, weight in _weights(inputs[0] or inputs[1], factor * scale, count, depth + 1):
            yield "divided" if divided and kind == "sum" else kind, weight
    else:
        yield "unknown", factor


def _constant(node: Any, name: str, inputs: list[Any]) -> float | None:
    if (all(inputs) and len(inputs) > 1) or (name == "Div" and not inputs[0]):
        return None
    value = node._saved_other if inputs[0] else node._saved_self
    if isinstance(value, Tensor) and value.numel() != 1:
        return None
    size = abs(float(value))
    return size if name == "Mul" or not size else 1 / size
