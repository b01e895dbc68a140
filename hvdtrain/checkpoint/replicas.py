"""Make the ranks' copies of the state equal, and check that they stay so."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from hvdtrain.activity import activity
from hvdtrain.checkpoint.shards import is_dtensor
from hvdtrain.checkpoint.tensor_files import as_bytes
from hvdtrain.distributed.world import World

HOST = torch.device("cpu")
_BATCH_BYTES, _ALIGNMENT = 2**25, 16


@torch.no_grad()
def broadcast_state(world: World, state: Mapping[Any, Any], through: torch.device = HOST) -> None:
    """Overwrite the tensors of `state` with rank 0's, wherever each rank has them.

    They travel in one small buffer on `through`, and so over NCCL if that is a GPU.
    """
    tensors = [value for value in state.values() if torch.is_tensor(value) and value.numel()]
    if world.size == 1 or not tensors:
        return
    # Many at a time, since each collective costs a cycle of Horovod's.
    batches: list[list[torch.Tensor]] = [[]]
    sizes = [0]
    for piece in (piece for tensor in tensors for piece in _pieces(tensor)):
        if sizes[-1] + _room(piece) > _BATCH_BYTES:
            batches.append([])
            sizes.append(0)
        batches[-1].append(piece)
        sizes[-1] += _room(piece)
    if through.type == "cuda":
        # FSDP2's NCCL communicator may be at work, and two that run at once can deadlock.
        with activity.waiting_for_others():
            torch.cuda.synchronize(through)
    buffer = torch.zeros(max(sizes), dtype=torch.uint8, device=through)
    for batch, size in zip(batches, sizes, strict=True):
        parts = zip(batch, buffer[:size].split(list(map(_room, batch))), strict=True)
        pairs = [(own, part[: own.nbytes].view(own.dtype).view(own.shape)) for own, part in parts]
        for own, sent in pairs if world.rank == 0 else ():
            sent.copy_(own, non_blocking=sent.is_cuda)
        world.broadcast(buffer[:size], f"state.{through.type}")
        for own, sent in pairs if world.rank else ():
            own.copy_(sent)


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield views that fit the buffer. They depend on the shape alone: ranks' strides differ."""
    if tensor.nbytes <= _BATCH_BYTES:
        yield tensor
        return
    rows = _BATCH_BYTES * len(tensor) // tensor.nbytes
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from _pieces(part)


def _room(tensor: torch.Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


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
