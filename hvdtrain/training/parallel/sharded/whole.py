"""Let a hook use sharded parameters and gradients as if they were whole.

Each torch function that gets one runs on a gathered copy. What it writes there, or in a view of
that, goes back into the shards. The copy lives as long as the hook refers to it.
"""

import sys
import weakref
from collections.abc import Callable, Container
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hvdtrain.training.building.metadata import needs_no_values, property_of

Gradient = Callable[[Any, str], Tensor | None]
_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")


class Sharded(Protocol):
    """`site` is the line that asks. A forward pass is under way while `depth` is not 0."""

    depth: int
    numbers: dict[Tensor, int]

    def gather(self, parameter: Any, site: str) -> tuple[Tensor, bool]:
        """Return a whole copy, and whether all ranks have asked for it."""

    def write(self, parameter: Any, whole: Tensor, on_all_ranks: bool) -> None: ...

    def in_passes(self, parameter: Any) -> Tensor:
        """Return the tensor that takes its place in the forward and backward pass."""


class WholeGradients(TorchFunctionMode):
    def __init__(self, parameters: Container[Tensor], gradient: Gradient) -> None:
        super().__init__()
        self._parameters, self._gradient = parameters, gradient

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {}, sys._getframe(1))

    def _call(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        if property_of(func) == ("grad", "__get__") and args[0] in self._parameters:
            return self._gradient(args[0], _site(caller))
        return func(*args, **kwargs)


class WholeTensors(WholeGradients):
    def __init__(self, model: Sharded, gradient: Gradient) -> None:
        super().__init__(model.numbers, gradient)
        self._model = model
        # By the memory of each copy: its parameter, and whether all ranks have asked for it.
        self._copies: weakref.WeakKeyDictionary[Any, tuple[Tensor, bool]] = (
            weakref.WeakKeyDictionary()
        )
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __enter__(self) -> Any:
        # A hook that has kept `p.data` expects it to follow the training.
        for parameter, _ in list(self._copies.values()):
            self._whole(parameter, "", {})
        return super().__enter__()

    def _call(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        if self._model.depth:
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _HOOKS and args[0] in self._parameters:
            return func(self._model.in_passes(args[0]), *args[1:], **kwargs)
        site = _site(caller)
        if property_of(func) == ("data", "__set__") and args[0] in self._parameters:
            return self._assign(args[0], self._whole(args[1], site, {}), site)
        if getattr(func, "__name__", "") == "__deepcopy__" and args[0] in self._parameters:
            whole = self._whole(args[0], site, {}).clone()
            return args[1].setdefault(id(args[0]), Parameter(whole, args[0].requires_grad))
        if needs_no_values(func):
            return super()._call(func, args, kwargs, caller)
        asked: dict[Any, bool] = {}
        args, kwargs = tree_map_only(Tensor, lambda t: self._whole(t, site, asked), (args, kwargs))
        result = func(*args, **kwargs)
        for tensor in filter(_has_storage, tree_leaves((args, kwargs))):
            if copy := self._copies.get(storage := tensor.untyped_storage()):
                self._model.write(copy[0], _on(storage, copy[0]), asked.get(id(storage), copy[1]))
        return result

    def _whole(self, tensor: Tensor, site: str, asked: dict[Any, bool]) -> Tensor:
        """`asked` learns, for the copy's memory, whether all ranks are making this call."""
        if (number := self._model.numbers.get(tensor)) is None:
            return tensor
        # Even if a copy is alive, since it need not be on the other ranks.
        values, on_all_ranks = self._model.gather(tensor, site)
        if (storage := self._storages.get(number)) is None:
            # Not the transport's own buffer, which it may hold on to for a moment.
            storage = self._storages[number] = torch.empty_like(values).untyped_storage()
        self._copies[storage] = tensor, on_all_ranks or self._copies.get(storage, (0, False))[1]
        asked[id(storage)] = on_all_ranks
        return _on(storage, tensor).copy_(values)

    def _assign(self, parameter: Tensor, values: Tensor, site: str) -> None:
        """As in torch, what a hook has kept of `p.data` stays as it was."""
        storage = self._storages.get(number := self._model.numbers[parameter])
        if storage is not None and storage is not values.untyped_storage():
            del self._storages[number], self._copies[storage]
        _, on_all_ranks = self._model.gather(parameter, site)
        self._model.write(parameter, values.detach().reshape(parameter.shape), on_all_ranks)


def _has_storage(value: Any) -> bool:
    return type(value) in (Tensor, Parameter) and value.layout == torch.strided


def _on(storage: Any, like: Tensor) -> Tensor:
    return (
        torch.empty(0, dtype=like.dtype, device=like.device)
        .set_(storage)[: like.numel()]
        .view(like.shape)
    )


def _site(frame: FrameType | None) -> str:
    """Return the nearest line outside torch."""
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}" if frame else ""
