"""What a model must offer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Task(torch.nn.Module):
    """A model with its loss. Only `loss` is required.

    Methods return sums, never means: the engine adds them up over all microbatches and divides
    once, so the result does not depend on how the examples were split.
    """

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        """Return the loss summed over the batch, and how many things it sums (examples, tokens)."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(batch)")

    def statistics(self, batch: Any) -> Mapping[str, float | Tensor]:
        """Return sums over one evaluation batch. Each is a number or a tensor of fixed shape."""
        loss, count = self.loss(batch)
        return {"loss": loss, "count": count}

    def scores(self, totals: Mapping[str, Any]) -> Mapping[str, Any]:
        """Turn `statistics`, added up over a whole set, into scores: by default, per count."""
        count = totals.get("count", totals["examples"])
        return {
            name: total / count if count else float("nan")
            for name, total in totals.items()
            if name not in ("count", "examples")
        }

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's groups. A group's `lr` is scaled and scheduled like `optim.lr`."""
        return [{"params": list(self.parameters())}]
