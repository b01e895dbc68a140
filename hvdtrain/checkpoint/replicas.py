"""Make the ranks' copies of the state equal, and check that they stay so."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hvdtrain.checkpoint.shards import is_dtensor
from hvdtrain.checkpoint.tensor_files import as_bytes
from hvdtrain.distributed.world import World

_BATCH_BYTES = 2**25


@torch.no_grad()
def broadcast_state(world: World, state: Mapping[Any, Any]) -> None:
    """Overwrite the tensors of `state` with rank 0's."""
    batch: list[torch.Tensor] = []
    tensors = [value for value in state.values() if torch.is_tensor(value) and value.numel()]
    size = 0
    # Many at a time, since each collective costs a cycle of Horovod's.
    for count, tensor in enumerate(tensors if world.size > 1 else [], 1):
        batch.append(tensor)
        if (size := size + tensor.nbytes) < _BATCH_BYTES and count < len(tensors):
            continue
        if world.rank:
            world.broadcast(flat := torch.empty(size, dtype=torch.uint8), "state")
            for item, part in zip(batch, flat.split([i.nbytes for i in batch]), strict=True):
                item.copy_(part.clone().view(item.dtype).view(item.shape))
        else:
            world.broadcast(torch.cat([as_bytes(item).cpu() for item in batch]), "state")
        batch, size = [], 0


def diverged_ranks(
    world: World, state: Mapping[str, Any], places: Sequence[int] = ()
) -> tuple[list[int], list[str]]:
    """Return the ranks whose tensors differ from most ranks', and those tensors' names.

    With `places`, a rank is compared only with those that have its place.
    """
    tensors = {
        n: each for n, each in state.items() if torch.is_tensor(each) and not is_dtensor(each)
    }
    places = places or [0] * world.size
    if not tensors or len(set(places)) == world.size:
        return [], []
    sums = [_checksum(tensor) for tensor in tensors.values()]
    mine = torch.stack([value.to(sums[0].device) for value in sums]).cpu().numpy()
    digests = world.allgather(hashlib.sha256(mine.data).digest())
    ranked = Counter(zip(places, digests, strict=True)).most_common()
    usual = dict(pair for pair, _ in reversed(ranked))
    odd = [rank for rank, digest in enumerate(digests) if digest != usual[places[rank]]]
    if not odd:
        return [], []
    everyone = world.allgather(mine)
    differ = everyone[odd[0]] != everyone[digests.index(usual[places[odd[0]]])]
    return odd, [name for name, differs in zip(tensors, differ, strict=True) if differs]


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Add up the bits on the device: whole numbers give one sum on any hardware."""
    kind = torch.int32 if tensor.element_size() % 4 == 0 and tensor.numel() else torch.uint8
    return as_bytes(tensor).view(kind).sum(dtype=torch.int32)
