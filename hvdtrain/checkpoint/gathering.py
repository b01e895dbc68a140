"""Bring a sharded state to rank 0, a tensor at a time."""

import zlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.manifest import TENSORS, WEIGHTS
from hvdtrain.checkpoint.shards import Shard
from hvdtrain.checkpoint.tensor_files import as_bytes
from hvdtrain.distributed.world import World

# A file's name, a tensor's name in it, and the tensor.
Entry = tuple[str, str, Tensor]


def by_file(snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    return {WEIGHTS: snapshot.weights, TENSORS: snapshot.tensors}


def whole_tensors(world: World, live: Snapshot) -> Iterator[Entry]:
    """Yield every tensor on rank 0. All ranks must run this to its end, with the same shards."""
    for file, tensors in by_file(live).items():
        for name, value in tensors.items():
            whole: Any = value.gather(world) if isinstance(value, Shard) else value
            if world.rank == 0:
                yield file, name, whole


def checksum(live: Snapshot, rank: int) -> int:
    """Return a number that changes with any tensor, or part of one, that this rank would save."""
    total = 0
    for name, tensor in live.given_by(rank):
        content = as_bytes(tensor).cpu().numpy()
        total = zlib.crc32(content.data, zlib.crc32(ascii((name, tensor.shape)).encode(), total))
    return total
