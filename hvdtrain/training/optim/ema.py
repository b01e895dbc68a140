"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from hvdtrain.checkpoint.shards import is_dtensor, local
from hvdtrain.task import Task


class Average(Protocol):
    """Weights that are evaluated and exported in place of those in training."""

    def update(self, updates: int) -> None: ...

    def in_place_of_weights(self) -> contextlib.AbstractContextManager[None]: ...

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Ema:
    """Covers float parameters and buffers, in fp32 or wider, under their `state_dict` names.

    The `constant` ones need no average.
    """

    def __init__(self, task: Task, decay: float, constant: Collection[str] = ()) -> None:
        self._task, self._decay = task, decay
        copies: dict[int, Tensor] = {}
        self._names: list[str] = []
        self.weights: dict[str, Tensor] = {}
        for name, value in task.state_dict(keep_vars=True).items():
            is_float = torch.is_tensor(value) and value.is_floating_point()
            if is_float and name not in constant and _has_average(value):
                if id(value) not in copies:  # tied weights share one
                    wide = torch.promote_types(value.dtype, torch.float32)
                    copies[id(value)] = value.detach().to(wide, copy=True)
                    self._names.append(name)
                self.weights[name] = copies[id(value)]

    @torch.no_grad()
    def update(self, updates: int) -> None:
        # ema = decay * ema + (1 - decay) * weights. The decay starts low, so that the random
        # first weights are soon forgotten.
        decay = min(self._decay, updates / (updates + 9))
        kept, live = self._pairs()
        torch._foreach_lerp_(
            kept, [b.to(a.dtype) for a, b in zip(kept, live, strict=True)], 1 - decay
        )

    @contextlib.contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        kept, live = self._pairs()
        originals = [tensor.clone() for tensor in live]
        torch._foreach_copy_(live, kept)
        yield
        torch._foreach_copy_(live, originals)

    def state_dict(self) -> dict[str, Tensor]:
        return self.weights

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self.weights.keys():
            kept = local(self.weights[name])
            kept.copy_(state[name].view_as(kept) if is_dtensor(self.weights[name]) else state[name])

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        live = self._task.state_dict()
        return [local(self.weights[n]) for n in self._names], [local(live[n]) for n in self._names]


def _has_average(value: Tensor) -> bool:
    """A mask with infinities has none. A rank cannot tell that from its shard of a parameter."""
    return is_dtensor(value) or bool(value.isfinite().all())
