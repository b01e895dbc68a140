"""Watch the calls that enter a sharded task."""

import copy
import functools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hvdtrain.training.building.metadata import needs_no_values


class Entry:
    """Takes a method's place, and hands each call of it to `enter`."""

    def __init__(
        self, enter: Callable[[Callable[[], Any]], Any], method: Callable[..., Any]
    ) -> None:
        functools.update_wrapper(self, method, updated=())
        self._enter, self._method = enter, method

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._enter(lambda: self._method(*arguments, **named))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A layer's copy has weights of its own, which are whole."""
        return copy.deepcopy(self._method, memo)


class Strays(TorchFunctionMode):
    """Refuses the task's use of a shard, which might give a wrong result or hang."""

    def __init__(self, is_shard: Callable[[Tensor], bool], refuse: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._is_shard, self._refuse = is_shard, refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (
            () if needs_no_values(func) else filter(torch.is_tensor, tree_leaves((args, kwargs)))
        )
        for shard in filter(self._is_shard, tensors):
            if not _is_called_by_engine(sys._getframe(1)):
                self._refuse(shard)
        return func(*args, **(kwargs or {}))


def _is_called_by_engine(frame: FrameType) -> bool:
    modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
    caller = next(name for name in modules if not name.startswith(("torch._", "torch.overrides")))
    return caller.startswith(("torch.distributed.", "hvdtrain.training.", "hvdtrain.checkpoint."))
