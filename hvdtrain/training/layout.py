"""Who holds which part of a run's state. Checkpoints have whole tensors, whatever this is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from hvdtrain.checkpoint import codec
from hvdtrain.checkpoint.shards import Shard, Split, is_dtensor, local
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError

# What torch's elementwise optimizers keep once for a parameter, and not for each element.
_SCALARS = ("step", "eta", "mu", "mu_product")


class ShardingError(UsageError):
    """The task does something that cannot work with `train.shard`."""


@dataclass
class Layout:
    """By default, every rank holds everything."""

    world: World
    # If the weights are sharded: each rank's place among those that share a copy of them.
    places: list[int] = field(default_factory=list)
    # Of the sharded parameters that were not contiguous before, as with channels-last.
    strides: dict[Parameter, tuple[int, ...]] = field(default_factory=dict)
    # What this rank's optimizer gets in place of a parameter, and by name how each is divided.
    pieces: dict[Parameter, Parameter] = field(default_factory=dict)
    splits: dict[str, Split] = field(default_factory=dict)
    # A piece is then a whole parameter, or empty. Otherwise it is a flat slice.
    has_owners: bool = False
    # The parameters that sharding has put in place of those that the constructor made.
    replaced: dict[Parameter, Parameter] = field(default_factory=dict)

    @property
    def is_sharded(self) -> bool:
        return bool(self.places or self.splits)

    def shards(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return a `state_dict` with a `Shard` for each of FSDP2's tensors."""
        return {
            name: Shard(Split.by_rows(value.shape, self.places), local(value).view(-1))
            if self.places and is_dtensor(value)
            else value
            for name, value in tensors.items()
        }

    def to_save(self, part: str, state: Any) -> Any:
        """Return a part of this rank's state as one of the whole run. All ranks must call this."""
        if part == "average" and state:
            return self.shards(state)
        if part != "optimizer" or not self.splits:
            return state
        if self.has_owners:
            return self._from_owners(state)
        by_name = {
            name: {
                key: Shard(self.splits[name], value) if self._is_sliced(name, key, value) else value
                for key, value in entries.items()
            }
            for name, entries in state["parameters"].items()
        }
        return {**state, "parameters": by_name}

    def to_divide(
        self, part: str, encoded: Any, saved: Mapping[str, Tensor], live: Any
    ) -> dict[str, Split]:
        """Say how to divide the tensors of a checkpoint's part. `live` is what will load it."""
        found = {}
        if part == "average" and self.places:
            own = self.shards(live.state_dict())
            for name, entry in codec.items(encoded).items():
                if isinstance(own.get(name), Shard):
                    found[entry["tensor"]] = own[name].split
        elif part == "optimizer" and self.splits:
            for name, entries in codec.items(codec.items(encoded)["parameters"]).items():
                found |= self._optimizer_splits(name, entries, saved) if name in self.splits else {}
        return found

    def to_load(self, part: str, state: Any) -> Any:
        """Leave out what was taken from a checkpoint for the other ranks' parameters."""
        if part != "optimizer" or not self.has_owners:
            return state
        mine = {
            name: entries
            for name, entries in state["parameters"].items()
            if name not in self.splits or self._holders(name)[self.world.rank]
        }
        return {**state, "parameters": mine}

    def _is_sliced(self, name: str, key: str, value: Any) -> bool:
        return name in self.splits and key not in _SCALARS and torch.is_tensor(value)

    def _holders(self, name: str) -> list[bool]:
        return [start < stop for start, stop in self.splits[name].spans]

    def _optimizer_splits(
        self, name: str, entries: Any, saved: Mapping[str, Tensor]
    ) -> dict[str, Split]:
        if self.has_owners:
            kinds, holders = codec.tensor_kinds(entries), self._holders(name)
            keys = [key for key, kind in kinds.items() if kind == "tensor" and saved[key].dim()]
            return {key: Split.owned(saved[key].shape, holders) for key in keys}
        # The shape may differ if the checkpoint is another optimizer's, which is then not loaded.
        return {
            entry["tensor"]: self.splits[name]
            for key, entry in codec.items(entries).items()
            if isinstance(entry, dict) and "tensor" in entry and key not in _SCALARS
            if saved[entry["tensor"]].shape == self.splits[name].shape
        }

    def _from_owners(self, state: dict[str, Any]) -> dict[str, Any]:
        rank, own = self.world.rank, state["parameters"]
        outline = tree_map_only(Tensor, _Outline, own)
        everyone = self.world.allgather(
            (outline, tree_map_only(Tensor, Tensor.cpu, state["groups"]))
        )
        by_name, groups = {}, []
        for number, names in enumerate(state["group_members"]):
            owners = [self._holders(n).index(True) if n in self.splits else 0 for n in names]
            # An optimizer may count a group's steps only where it has a gradient.
            groups.append(everyone[owners[0]][1][number])
            for name, owner in zip(names, owners, strict=True):
                if name in everyone[owner][0]:
                    holds = name not in self.splits or self._holders(name)[rank]
                    entries = everyone[owner][0][name]
                    by_name[name] = self._owned(name, entries, own[name] if holds else None)
        return {**state, "parameters": by_name, "groups": groups}

    def _owned(self, name: str, outline: Any, own: Any) -> Any:
        if name not in self.splits:
            return own
        tensors, holders = filter(torch.is_tensor, tree_leaves(own)), self._holders(name)

        def shard(leaf: Any) -> Any:
            if not isinstance(leaf, _Outline):
                return leaf
            tensor = torch.empty(0, dtype=leaf.dtype) if own is None else next(tensors)
            return Shard(Split.owned(leaf.shape, holders), tensor.detach().reshape(-1))

        return tree_map(shard, outline)


class _Outline:
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
