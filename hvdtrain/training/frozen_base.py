"""Frozen weights that the task loads from a named source. Checkpoints hold only their checksums."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from hvdtrain.activity import phase
from hvdtrain.checkpoint.shards import Shard
from hvdtrain.distributed.world import SharedError
from hvdtrain.files import short_hash
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.layout import Layout

# `source`, `revision`, `checksums` by the tensors' names, and the `settings` of what is on top.
Record = dict[str, Any]

_BLOCK = 2**18
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class FrozenBase:
    """All ranks must make the same calls. `record` is of the weights as they were constructed."""

    task: Task
    layout: Layout
    record: Record = field(default_factory=dict)

    @classmethod
    def of(cls, task: Task, layout: Layout) -> "FrozenBase":
        base = cls(task, layout)
        if names := names_in_source(task):
            said = task.frozen_source() or {}
            base.record = {key: said.get(key) for key in ("source", "revision", "settings")}
            base.record["checksums"] = base._checksums(names)
        return base

    @property
    def names(self) -> Collection[str]:
        return self.record.get("checksums", {}).keys()

    def unchanged(self) -> Record | None:
        """Return the record of those that are still as they were, since a hook may thaw some."""
        now = self._checksums(self.names) if self.names else {}
        same = {name: each for name, each in now.items() if each == self.record["checksums"][name]}
        return {**self.record, "checksums": same} if same else None

    def verify(self, saved: Record) -> None:
        """Before anything is loaded: refuse if the constructor has not given the same weights."""
        wanted, own = saved["checksums"], self.record.get("checksums", {})
        found = own if wanted.keys() <= own.keys() else self._checksums(wanted)
        if changed := [name for name, each in wanted.items() if found.get(name) != each]:
            revision = saved["revision"]
            pin = f", or set model.options.revision={revision}" if revision else ""
            raise SharedError(
                "The checkpoint holds only what was trained, and takes the rest from "
                f"{saved['source']}{f' at revision {revision}' * bool(revision)}. But the model "
                f"now has different weights in {some(changed, 3)}. Restore those files and the "
                f"model's settings{pin}.",
                exit_status=2,
            )

    def digest_of_all(self) -> str:
        """Return a name for the present values of all parameters."""
        state = self.task.state_dict(keep_vars=True)
        names = sorted(name for name, each in state.items() if isinstance(each, Parameter))
        return short_hash(self._checksums(names))

    def _checksums(self, names: Collection[str]) -> dict[str, str]:
        world, state = self.layout.world, self.layout.shards(self.task.state_dict())
        tensors = {name: state[name] for name in names if name in state}
        with phase("checking the frozen weights", long_running=True):
            own = [_checksum(tensor, world.rank) for tensor in tensors.values()]
            by_rank = world.allgather(
                own and torch.stack([s.to(own[0].device) for s in own]).tolist()
            )
        found, places = {}, self.layout.places
        for (name, tensor), sums in zip(tensors.items(), zip(*by_rank, strict=True), strict=True):
            holders = places if isinstance(tensor, Shard) else [0] * world.size
            by_place = dict(reversed(list(zip(holders, sums, strict=True))))
            if odd := [r for r, each in enumerate(sums) if each != by_place[holders[r]]]:
                raise SharedError(
                    f"The pretrained weights on {world.name(*odd)} differ from the other ranks' in "
                    f"{name}. Give every host the same files, or name a revision.",
                    exit_status=2,
                )
            found[name] = f"{sum(by_place.values()) % 2**64:016x}"
        return found


def names_in_source(task: Task) -> list[str]:
    """Return the frozen parameters that need not be saved."""
    if not (said := task.frozen_source()):
        return []
    state = task.state_dict(keep_vars=True)
    frozen = (n for n, each in state.items() if torch.is_tensor(each) and not each.requires_grad)
    return sorted(set(frozen).intersection(said["names"]))


@torch.no_grad()
def _checksum(tensor: Tensor | Shard, rank: int) -> Tensor:
    """Return the sum of each element's bits times an odd number for its place, modulo 2^64.

    That is the same on any device, and the sums of a tensor's shards add up to its own.
    """
    start = tensor.split.spans[rank][0] if isinstance(tensor, Shard) else 0
    flat = tensor.part if isinstance(tensor, Shard) else tensor.reshape(-1)
    words, factors = flat.view(_WORDS[flat.element_size()]), _factors(flat.device)
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    for block in range(start // _BLOCK, -(-(start + len(words)) // _BLOCK)):
        first = max(block * _BLOCK, start)
        part = words[first - start : (block + 1) * _BLOCK - start]
        weighted = factors[first % _BLOCK :][: len(part)] * part
        total += weighted.sum() * factors[block % _BLOCK]
    return total


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """SplitMix64, written out: they are part of the format, and numpy's generators may change."""
    mixed = np.arange(1, _BLOCK + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return torch.from_numpy((mixed | np.uint64(1)).view(np.int64)).to(device)
