"""A model's gradients as a few flat tensors, which depend on the model alone."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.errors import UsageError
from hvdtrain.training.strides import dense_strides

# Each gradient starts on a 64-byte boundary, as vector kernels like.
_ALIGN = 16


class Bucket:
    def __init__(self, number: int, named: dict[str, Parameter]) -> None:
        self.name = f"gradients.{number}"
        self.names, self.parameters = list(named), list(named.values())
        lengths = [-(-parameter.numel() // _ALIGN) * _ALIGN for parameter in self.parameters]
        first = self.parameters[0]
        self.flat = torch.zeros(sum(lengths), dtype=_sum_dtype(first), device=first.device)
        self.parts = self.flat.split(lengths)
        # A view has its parameter's strides, so that channels-last gradients need no reordering.
        self.views = [
            part.as_strided(parameter.shape, dense_strides(parameter))
            for parameter, part in zip(self.parameters, self.parts, strict=True)
        ]
        self.reset()

    def reset(self) -> None:
        self.mark_empty()
        # The views whose gradients the step's last backward pass has yet to bring.
        self.waiting_for, self.sent = set(range(len(self.views))), False

    def mark_empty(self) -> None:
        """A view that is not `filled` holds stale values, until `gradients`."""
        self.filled = [False] * len(self.views)

    def entries(self) -> Iterator[tuple[str, Parameter, Tensor]]:
        return zip(self.names, self.parameters, self.views, strict=True)

    def gradients(self) -> Tensor:
        """Return `flat`, with zeros for the parameters that have had no gradient."""
        for view, filled in zip(self.views, self.filled, strict=True):
            if not filled:
                view.zero_()
        return self.flat


def make_buckets(named: Iterable[tuple[str, Parameter]], megabytes: float) -> list[Bucket]:
    return [Bucket(number, group) for number, group in enumerate(partition(named, megabytes))]


def partition(
    named: Iterable[tuple[str, Parameter]], megabytes: float
) -> list[dict[str, Parameter]]:
    """Backward reaches the last parameters first. The first bucket is small, to leave early."""
    groups: list[dict[str, Parameter]] = []
    filling: dict[torch.dtype, tuple[dict[str, Parameter], int]] = {}
    for name, parameter in [(n, p) for n, p in named if p.requires_grad and p.numel()][::-1]:
        dtype = _sum_dtype(parameter)
        group, size = filling.pop(dtype, ({}, 0))
        if not group:
            groups.append(group)
        group[name] = parameter
        size += parameter.numel() * dtype.itemsize
        if size < megabytes * 2**20 / (4 if group is groups[0] else 1):
            filling[dtype] = (group, size)
    if not groups:
        raise UsageError("The model has no parameter to train. Leave at least one unfrozen.")
    return groups


def _sum_dtype(parameter: Parameter) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)
