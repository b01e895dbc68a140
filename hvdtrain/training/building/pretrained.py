"""Leave the weights that transformers loads in their files, until a rank takes its rows.

`from_pretrained` maps the files, but converts each tensor that is wanted in another type, and so
holds the model whole. Here it gets memory that is not yet written to, which costs nothing. Any use
of such a tensor writes it first, so a constructor sees the same values as ever.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hvdtrain.training.building.metadata import needs_no_values, property_of

_LOADERS = ("transformers.core_model_loading", "transformers.modeling_utils")
_CONVERSIONS = ("to", "float", "cpu")
_ALIASES = ("detach", "data_ptr", "untyped_storage")


class Pretrained(TorchFunctionMode):
    """Construct a task inside this. Afterwards, each parameter must be taken or filled."""

    def __init__(self) -> None:
        super().__init__()
        # By address: the tensor that transformers got, and the one in the file, maybe the same.
        self._untouched: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _CONVERSIONS and "memory_format" not in kwargs and _is_host_matrix(args[0]):
            tensor, trial = args[0], args[0].new_empty(0)
            wanted = func(trial, *args[1:], **kwargs)
            is_loading = sys._getframe(1).f_globals.get("__name__") in _LOADERS
            if (
                is_loading
                and wanted.is_cpu
                and not tensor.requires_grad
                and self.in_file(tensor) is None
            ):
                result = tensor if wanted is trial else torch.empty_like(tensor, dtype=wanted.dtype)
                self._untouched[result.data_ptr()] = result, tensor
                return result
            if wanted is trial:
                return tensor
        is_alias = name in _ALIASES or (property_of(func) or [""])[0] == "data"
        is_alias |= (
            name == "contiguous" and len(args) + len(kwargs) == 1 and args[0].is_contiguous()
        )
        if self._untouched and not (is_alias or needs_no_values(func)):
            self.fill(filter(_is_host_matrix, tree_leaves((args, kwargs))))
        return func(*args, **kwargs)

    def in_file(self, tensor: Tensor) -> Tensor | None:
        """Return where an untouched tensor's values are. They may be of another type."""
        found = self._untouched.get(tensor.data_ptr()) if _is_host_matrix(tensor) else None
        return found[1] if found else None

    def forget(self, tensor: Tensor) -> None:
        if _is_host_matrix(tensor):
            self._untouched.pop(tensor.data_ptr(), None)

    def fill(self, tensors: Iterable[Tensor]) -> None:
        """Make them ordinary tensors."""
        for tensor in tensors:
            if self.in_file(tensor) is not None:
                result, source = self._untouched.pop(tensor.data_ptr())
                if result is not source:
                    result.copy_(source)

    def fill_all_but(self, kept: Iterable[Tensor]) -> None:
        addresses = {tensor.data_ptr() for tensor in filter(_is_host_matrix, kept)}
        self.fill([pair[0] for at, pair in self._untouched.items() if at not in addresses])


def _is_host_matrix(value: Any) -> bool:
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout == torch.strided
        and value.dim() > 1
        and value.numel() > 0
    )
