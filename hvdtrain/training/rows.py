"""What `Task.embed` returns: tensors with a row for each example. Check, join and gather them."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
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
    """`form` is the tuple or dict that `tensors` came in, with an empty tensor for each."""

    form: Any
    tensors: list[Tensor]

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
                f"{f' for {examples} examples' * bool(examples)}. It must return real tensors with "
                "a row for each example: one, or a tuple or dict of them. Give each view of an "
                "example a tensor of its own, and use a temperature in joint_loss."
            )
        form = map_tensors(lambda tensor: torch.empty(0), embedded)
        return cls(form, [leaf.to(device) for _, leaf in found])

    def __len__(self) -> int:
        return len(self.tensors[0])

    def columns(self) -> list[Column]:
        names = (name for name, leaf in leaves(self.form) if leaf is not None)
        pairs = zip(names, self.tensors, strict=True)
        return [Column(name, tensor.dtype, tuple(tensor.shape[1:])) for name, tensor in pairs]

    def copied(self, device: torch.device) -> "Rows":
        """Without the graph, and without the larger tensor of which a row may be a slice."""
        return Rows(self.form, [each.detach().to(device, copy=True) for each in self.tensors])

    def embedded(self) -> Any:
        """Return the tensors as `joint_loss` takes them."""
        tensors = iter(self.tensors)
        return map_tensors(lambda _: next(tensors), self.form)


def joined(parts: list[Rows]) -> Rows:
    _require_alike(part.columns() for part in parts)
    columns = zip(*(part.tensors for part in parts), strict=True)
    return Rows(parts[0].form, list(map(torch.cat, columns)))


def gather(
    world: World, mine: dict[Key, Rows], device: torch.device, name: str
) -> tuple[Rows | None, dict[Key, slice]]:
    """Return all ranks' rows in the order of their keys, and where each key's are.

    All ranks must call this. One that has no rows gets none.
    """
    outlines = world.exchange([(key, len(rows), rows.columns()) for key, rows in mine.items()])
    pieces = sorted(piece for outline in outlines for piece in outline)
    _require_alike(columns for _, _, columns in pieces)
    edges = itertools.accumulate((length for _, length, _ in pieces), initial=0)
    spans = {p[0]: slice(*span) for p, span in zip(pieces, itertools.pairwise(edges), strict=True)}
    if world.size == 1 or not pieces:
        return joined([mine[key] for key in spans]) if mine else None, spans

    # As bytes and in equal parts, so that one allgather carries every type, from idle ranks too.
    columns = pieces[0][2]
    most = max(sum(length for _, length, _ in outline) for outline in outlines)
    widths = [math.prod(each.shape) * each.dtype.itemsize * most for each in columns]
    starts = [0, *itertools.accumulate(-(-width // _ALIGN) * _ALIGN for width in widths)]
    whole = torch.empty(world.size, starts[-1], dtype=torch.uint8, device=device)

    def table(rank: int, number: int) -> Tensor:
        column, part = columns[number], whole[rank, starts[number] :][: widths[number]]
        return part.view(column.dtype).view(most, *column.shape)

    own = joined(list(mine.values())) if mine else None
    for number, tensor in enumerate(own.tensors if own else ()):
        table(world.rank, number)[: len(tensor)] = tensor
    world.wait(world.allgather_async(whole.view(-1), whole[world.rank], name))
    if not own:
        return None, spans
    parts: dict[Key, list[Tensor]] = {key: [] for key in spans}
    for (rank, outline), number in itertools.product(enumerate(outlines), range(len(columns))):
        lengths = [length for _, length, _ in outline]
        theirs = table(rank, number)[: sum(lengths)].split(lengths) if lengths else ()
        for (key, _, _), tensor in zip(outline, theirs, strict=True):
            parts[key].append(tensor)
    return Rows(own.form, list(map(torch.cat, zip(*parts.values(), strict=True)))), spans


def _require_alike(all_columns: Iterable[list[Column]]) -> None:
    kinds = list(dict.fromkeys(map(tuple, all_columns)))
    if len(kinds) > 1:
        one, other = (" and ".join(map(str, kind)) for kind in kinds[:2])
        raise SharedError(
            f"embed returns {one} for one microbatch, but {other} for another, so they cannot be "
            "joined. Pool over what varies in length, or pad it to one length.",
            exit_status=2,
        )
