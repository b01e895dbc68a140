"""A classifier's logits, and its answers by name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def widened(logits: Tensor) -> Tensor:
    """Under autocast on a GPU, cross_entropy would take its log-softmax in half precision."""
    return logits.float() if logits.dtype in (torch.float16, torch.bfloat16) else logits


def labelled(logits: Tensor, classes: Sequence[str] | None) -> list[dict[str, Any]]:
    """Return each row's likeliest class, by its name where it has one, with its probability."""
    probabilities, numbers = logits.float().softmax(1).max(1)
    names = dict(enumerate(classes or ()))
    return [
        {"label": names.get(number, number), "probability": probability}
        for number, probability in zip(numbers.tolist(), probabilities.tolist(), strict=True)
    ]
