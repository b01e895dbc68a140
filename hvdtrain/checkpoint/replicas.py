"""Make the ranks' copies of the state equal, and check that they stay so."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from hvdtrain.checkpoint.format import Snapshot, as_bytes
from hvdtrain.cluster.world import World


def share_snapshot(world: World, snapshot: Snapshot | None) -> Snapshot | None:
    """Return rank 0's snapshot on every rank, so that no other needs to see its disk."""
    if world.size == 1:
        return snapshot
    outline = world.share(
        snapshot and (_shapes(snapshot.weights), snapshot.skeleton, _shapes(snapshot.tensors))
    )
    if not outline:
        return None
    snapshot = snapshot or Snapshot(_blanks(outline[0]), outline[1], _blanks(outline[2]))
    copy_from_first(world, snapshot.weights)
    copy_from_first(world, snapshot.tensors)
    return snapshot


@torch.no_grad()
def copy_from_first(world: World, state: Mapping[str, Any]) -> None:
    """Overwrite the tensors of `state` with rank 0's."""
    batch: list[torch.Tensor] = []
    tensors = [value for value in state.values() if torch.is_tensor(value) and value.numel()]
    # Many at a time, since each collective costs a cycle of Horovod's.
    for tensor in tensors if world.size > 1 else []:
        batch.append(tensor)
        if sum(item.nbytes for item in batch) < 2**25 and tensor is not tensors[-1]:
            continue
        flat = torch.cat([as_bytes(item).cpu() for item in batch])
        world.broadcast(flat, "state")
        if world.rank:
            for item, part in zip(batch, flat.split([i.nbytes for i in batch]), strict=True):
                item.copy_(part.clone().view(item.dtype).view(item.shape))
        batch = []


def strays(world: World, state: Mapping[str, Any]) -> tuple[list[int], list[str]]:
    """Return the ranks whose tensors differ from most ranks', and those tensors' names."""
    if world.size == 1:
        return [], []
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    sums = [_checksum(tensor) for tensor in tensors.values()]
    mine = torch.stack([value.to(sums[0].device) for value in sums]).cpu().numpy()
    digests = world.gather(hashlib.sha256(mine.data).digest())
    usual = Counter(digests).most_common(1)[0][0]
    odd = [rank for rank, digest in enumerate(digests) if digest != usual]
    if not odd:
        return [], []
    everyone = world.gather(mine)
    differ = everyone[odd[0]] != everyone[digests.index(usual)]
    return odd, [name for name, differs in zip(tensors, differ, strict=True) if differs]


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Add up the bits on the device: whole numbers give one sum on any hardware."""
    kind = torch.int32 if tensor.element_size() % 4 == 0 and tensor.numel() else torch.uint8
    return as_bytes(tensor).view(kind).sum(dtype=torch.int32)


def _shapes(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _blanks(shapes: dict[str, tuple[torch.Size, torch.dtype]]) -> dict[str, torch.Tensor]:
    return {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in shapes.items()}
