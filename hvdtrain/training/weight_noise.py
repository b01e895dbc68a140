"""Variational noise: a step's gradient is taken at disturbed weights."""

import contextlib
from collections.abc import Iterator

import torch

from hvdtrain.seeding import reseed
from hvdtrain.task import Task


@contextlib.contextmanager
def noisy_weights(task: Task, deviation: float, seed: int) -> Iterator[None]:
    """Add the same noise on every rank for the length of a block."""
    weights = [p.detach() for p in dict.fromkeys(task.noisy_parameters()) if p.requires_grad]
    # Undone by copying: subtracting the noise would leave rounding errors behind.
    originals = [weight.clone() for weight in weights]
    reseed(seed, weights[0].device if weights else None)
    for weight in weights:
        weight.add_(torch.randn_like(weight), alpha=deviation)
    yield
    for weight, original in zip(weights, originals, strict=True):
        weight.copy_(original)
