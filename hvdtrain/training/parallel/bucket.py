"""A model's gradients as a few flat tensors, which never depend on timing."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.config.schema import Config
from hvdtrain.errors import UsageError
from hvdtrain.training.strides import dense_strides

# Each gradient starts on a 64-byte boundary, as vector kernels like.
_ALIGN = 16
# Each bucket costs a round trip, so none is under an eighth of the usual size.
_BUCKETS_BETWEEN_HOSTS, _MOST_DIVISION = 16, 8


class Bucket:
    """`flat` divides evenly among `ranks`, and `own` is the share of `rank`."""

    def __init__(
        self,
        number: int,
        named: dict[str, Parameter],
        rank: int = 0,
        ranks: int = 1,
        device: torch.device | None = None,
    ) -> None:
        self.name = f"gradients.{number}"
        self.names, self.parameters = list(named), list(named.values())
        lengths, share = _lengths(self.parameters, ranks)
        first = self.parameters[0]
        self.flat = torch.zeros(
            share * ranks, dtype=sum_dtype(first), device=device or first.device
        )
        self.parts = self.flat[: sum(lengths)].split(lengths)
        self.share = slice(rank * share, (rank + 1) * share)
        self.own = self.flat[self.share]
        # A view has its parameter's strides, so that channels-last gradients need no reordering.
        self.views = [
            part.as_strided(parameter.shape, dense_strides(parameter))
            for parameter, part in zip(self.parameters, self.parts, strict=True)
        ]
        self.reset()

    def reset(self) -> None:
        self.mark_empty()
        # The views whose gradients the step's last backward pass has yet to bring.
        self.waiting_for, self.sent = (
            {n for n, p in enumerate(self.parameters) if p.requires_grad},
            False,
        )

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


def bucket_spans(parameters: Iterable[Parameter], ranks: int) -> Iterator[list[tuple[int, int]]]:
    """Yield, for each parameter of a bucket, the elements that are in each rank's share."""
    lengths, share = _lengths(parameters := list(parameters), ranks)
    for parameter, start in zip(parameters, itertools.accumulate(lengths, initial=0), strict=False):
        cuts = (min(max(n * share - start, 0), parameter.numel()) for n in range(ranks + 1))
        yield list(itertools.pairwise(cuts))


def aligned(length: int) -> int:
    return -(-length // _ALIGN) * _ALIGN


def _lengths(parameters: list[Parameter], ranks: int) -> tuple[list[int], int]:
    lengths = [aligned(parameter.numel()) for parameter in parameters]
    return lengths, -(-sum(lengths) // (_ALIGN * ranks)) * _ALIGN


def bucket_megabytes(
    config: Config, parameters: Iterable[Parameter], on_gpu: bool, between_hosts: bool
) -> float:
    """A link idles until the first bucket is full, and the last is never hidden by backward."""
    train, most = config.train, config.train.bucket_megabytes(on_gpu)
    is_whole = train.shard == "none" and config.sync.method in ("ring", "fp16")
    if train.bucket_mb or not (between_hosts and is_whole and train.overlap):
        return most
    size = sum(p.numel() * sum_dtype(p).itemsize for p in parameters if p.requires_grad) / 2**20
    return min(max(size / _BUCKETS_BETWEEN_HOSTS, most / _MOST_DIVISION), most)


def make_buckets(named: Iterable[tuple[str, Parameter]], megabytes: float) -> list[Bucket]:
    return [Bucket(number, group) for number, group in enumerate(partition(named, megabytes))]


def partition(
    named: Iterable[tuple[str, Parameter]], megabytes: float, frozen: bool = False
) -> list[dict[str, Parameter]]:
    """Backward reaches the last parameters first. The first bucket is small, to leave early."""
    groups: list[dict[str, Parameter]] = []
    filling: dict[torch.dtype, tuple[dict[str, Parameter], int]] = {}
    floats = [(name, p) for name, p in named if p.is_floating_point() and p.numel()]
    for name, parameter in [(name, p) for name, p in floats if p.requires_grad != frozen][::-1]:
        dtype = sum_dtype(parameter)
        group, size = filling.pop(dtype, ({}, 0))
        if not group:
            groups.append(group)
        group[name] = parameter
        size += parameter.numel() * dtype.itemsize
        if size < megabytes * 2**20 / (4 if group is groups[0] else 1):
            filling[dtype] = (group, size)
    if not groups and not frozen:
        raise UsageError("The model has no parameter to train. Leave at least one unfrozen.")
    return groups


def sum_dtype(parameter: Parameter) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)
