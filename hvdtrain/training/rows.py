"""What `Task.embed` returns: tensors with a row for each example. Check, join and gather them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdtrain.data.transfer import leaves, map_tensors
from hvdtrain.distributed.world import SharedError, World
from hvdtrain.errors import UsageError

# A piece of a microbatch, by their numbers in the plan.
Key = tuple[int, int]
_ALIGN = 8


class Column(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        kind = f"{str(self.dtype).removeprefix('torch.')} rows of the shape {list(self.shape)}"
        return f"{kind} as {self.name!r}" if self.name else kind


@dataclass
class Rows:
    """`form` is the tuple or dict that `tensors` came in, with an empty tensor for each.

    `had_graph` tells which of them asked for a gradient when `embed` returned them.
    """

    form: Any
    tensors: list[Tensor]
    had_graph: Sequence[bool] = ()

    @classmethod
    def of(cls, task: Any, embedded: Any, examples: int | None, device: torch.device) -> "Rows":
        found = [(name, leaf) for name, leaf in leaves(embedded) if leaf is not None]
        for name, leaf in found or [("", embedded)]:
            is_plain = torch.is_tensor(leaf) and leaf.layout == torch.strided
            if is_plain and leaf.dim() and examples in (None, len(leaf)) and not leaf.is_complex():
                continue
            what = type(leaf).__name__
            if is_plain:
                what = f"{'complex ' * leaf.is_complex()}tensor of the shape {list(leaf.shape)}"
            raise UsageError(
                f"{type(task).__name__}.embed returns a {what}{f' as {name!r}' * bool(name)}"
                f"{f' for {examples} examples' * bool(examples)}. "
                "It must return real tensors with a row for each example: one, or a tuple or dict "
                "of them. Give each view of an example a tensor of its own, and read a shared "
                "value, such as a temperature, in joint_loss."
            )
        form = map_tensors(lambda tensor: torch.empty(0), embedded)
        return cls(
            form, [leaf.to(device) for _, leaf in found], [leaf.requires_grad for _, leaf in found]
        )

    def __len__(self) -> int:
        return len(self.tensors[0])

    def columns(self) -> list[Column]:
        names = (name for name, leaf in leaves(self.form) if leaf is not None)
        pairs = zip(names, self.tensors, strict=True)
        return [Column(name, tensor.dtype, tuple(tensor.shape[1:])) for name, tensor in pairs]

    def copied(self, device: torch.device) -> "Rows":
        """Without the graph, and without the larger tensor of which a row may be a slice."""
        return replace(self, tensors=[each.detach().to(device, copy=True) for each in self.tensors])

    def embedded(self) -> Any:
        """Return the tensors as `joint_loss` takes them."""
        tensors = iter(self.tensors)
        return map_tensors(lambda _: next(tensors), self.form)


def joined(parts: list[Rows]) -> Rows:
    _require_alike(part.columns() for part in parts)
    columns = zip(*(part.tensors for part in parts), strict=True)
    return Rows(parts[0].form, list(map(torch.cat, columns)))


class _Outline(NamedTuple):
    key: Key
    length: int
    columns: list[Column]
    had_graph: Sequence[bool]


def gather(
    world: World, mine: dict[Key, Rows], device: torch.device, name: str
) -> tuple[Rows | None, dict[Key, slice]]:
    """Return all ranks' rows by rising key, and where each key's are. All ranks must call this."""
    own = [_Outline(key, len(rows), rows.columns(), rows.had_graph) for key, rows in mine.items()]
    outlines = world.exchange(own)
    if not (pieces := sorted(piece for theirs in outlines for piece in theirs)):
        return None, {}
    _require_alike(piece.columns for piece in pieces)
    forms = [next((rows.form for rows in mine.values()), None)]
    if not all(outlines):  # an idle rank needs another's
        forms += world.exchange(forms[0])

    parts = {key: rows.tensors for key, rows in mine.items()}
    if world.size > 1:
        parts = _exchange_tensors(world, parts, outlines, device, name)
    tensors = list(map(torch.cat, zip(*(parts[piece.key] for piece in pieces), strict=True)))
    had_graph = list(map(any, zip(*(piece.had_graph for piece in pieces), strict=True)))
    edges = itertools.pairwise(itertools.accumulate((each.length for each in pieces), initial=0))
    spans = {piece.key: slice(*span) for piece, span in zip(pieces, edges, strict=True)}
    return Rows(next(form for form in forms if form is not None), tensors, had_graph), spans


def _exchange_tensors(
    world: World,
    mine: dict[Key, list[Tensor]],
    outlines: list[list[_Outline]],
    device: torch.device,
    name: str,
) -> dict[Key, list[Tensor]]:
    """As bytes and in equal parts, so that one allgather carries any type, from any rank."""
    columns = next(filter(None, outlines))[0].columns
    most = max(sum(piece.length for piece in theirs) for theirs in outlines)
    widths = [math.prod(each.shape) * each.dtype.itemsize * most for each in columns]
    starts = [0, *itertools.accumulate(-(-width // _ALIGN) * _ALIGN for width in widths)]
    whole = torch.empty(world.size, starts[-1], dtype=torch.uint8, device=device)

    def table(rank: int, number: int) -> Tensor:
        column, part = columns[number], whole[rank, starts[number] :][: widths[number]]
        return part.view(column.dtype).view(most, *column.shape)

    for number, tensor in enumerate(map(torch.cat, zip(*mine.values(), strict=True))):
        table(world.rank, number)[: len(tensor)] = tensor
    world.wait(world.allgather_async(whole.view(-1), whole[world.rank], name))
    parts = {}
    for rank, theirs in enumerate(outlines):
        tables, start = [table(rank, number) for number in range(len(columns))], 0
        for piece in theirs:
            parts[piece.key] = [each[start : start + piece.length] for each in tables]
            start += piece.length
    return parts


def _require_alike(all_columns: Iterable[list[Column]]) -> None:
    kinds = list(dict.fromkeys(map(tuple, all_columns)))
    if len(kinds) > 1:
        one, other = (" and ".join(map(str, kind)) for kind in kinds[:2])
        raise SharedError(
            f"embed returns {one} for one microbatch, but {other} for another, so they cannot be "
            "joined. Pool over what varies in length, or pad it to one length.",
            exit_status=2,
        )
