"""Copy a save's tensors from the device to pinned memory, and wait for the device once."""

import contextlib
import itertools
import logging
import mmap
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvdtrain.checkpoint.format import Snapshot, host_copy
from hvdtrain.checkpoint.shards import Shard
from hvdtrain.distributed.memory import free_memory
from hvdtrain.distributed.world import World
from hvdtrain.text import byte_size

log = logging.getLogger(__name__)

_ALIGNMENT = 64
# So that a state which grows by a few numbers is not pinned anew for each save.
_SPARE_BYTES = 2**20
_PORTABLE = 1  # cudaHostRegisterPortable


class Staging:
    """Every save uses the same memory, so a result is valid only until the next call."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._pinned: _Pinned | None = None
        self._can_pin = True

    def copy(self, live: Snapshot) -> Snapshot:
        """Return a copy in host memory, so that training can go on."""
        moved = self._moved([*live.weights.values(), *live.tensors.values()], sharers=1)
        return live.mapped(lambda t: moved[id(t)] if id(t) in moved else host_copy(t))

    def own_share(self, live: Snapshot) -> Snapshot:
        """Return a sharded state with what this rank gives to a save in pinned memory, if it fits.

        Nothing else is copied, so the result must be written before training goes on.
        """
        world = self._world
        given = [tensor for _, tensor in live.given_by(world.rank)]
        moved = self._moved(given, sharers=world.hosts.count(world.hosts[world.rank]))

        def staged(value: Any) -> Any:
            if isinstance(value, Shard):
                return replace(value, part=staged(value.part))
            return moved.get(id(value), value)

        return live.mapped(staged)

    def close(self) -> None:
        self._pinned = None

    def _moved(self, tensors: list[Tensor], sharers: int) -> dict[int, Tensor]:
        """Return a pinned copy of each tensor on a GPU, by its id; or none, if they do not fit."""
        sources = list({id(t): t for t in tensors if t.is_cuda and t.numel()}.values())
        sizes = (each.nbytes + -each.nbytes % _ALIGNMENT for each in sources)
        *starts, size = itertools.accumulate(sizes, initial=0)
        if not sources or not (pinned := self._reserve(size, sharers, sources[0].device)):
            return {}
        moved = {
            id(each): pinned.like(each, start).copy_(each.detach(), non_blocking=True)
            for each, start in zip(sources, starts, strict=True)
        }
        for device in {each.device for each in sources}:
            torch.cuda.current_stream(device).synchronize()
        return moved

    def _reserve(self, size: int, sharers: int, device: torch.device) -> "_Pinned | None":
        if not self._can_pin or (self._pinned and self._pinned.size >= size):
            return self._pinned
        self.close()  # first, so that one is held and not two
        try:
            # It is held until the job ends, and can never be swapped out.
            if 2 * size * sharers > min(free_memory().values()):
                raise OSError("that would take over half of the memory that is free to this job")
            self._pinned = _Pinned(size + _SPARE_BYTES, device)
        except OSError as error:
            self._can_pin = False
            log.warning(
                f"{byte_size(size)} of memory cannot be pinned for saves: {error}. Saves will copy "
                "one tensor at a time, which is slower."
            )
        return self._pinned


class _Pinned:
    """torch's own pinned memory is rounded up to a power of two, and is never given back."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self._memory = size, mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        whole, cudart = torch.frombuffer(self._memory, dtype=torch.uint8), torch.cuda.cudart()
        if error := _apart(device, cudart.cudaHostRegister, whole.data_ptr(), size, _PORTABLE):
            raise OSError(f"cudaHostRegister gave error {error}")
        weakref.finalize(self, _unpin, whole, device).atexit = False

    def like(self, tensor: Tensor, start: int) -> Tensor:
        """Each has a storage of its own, since safetensors may refuse tensors that share one."""
        flat = torch.frombuffer(self._memory, dtype=torch.uint8, count=tensor.nbytes, offset=start)
        return flat.view(tensor.dtype).view(tensor.shape)


def _unpin(whole: Tensor, device: torch.device) -> None:
    """The tensor has kept its pages mapped until now."""
    with contextlib.suppress(RuntimeError):  # a GPU that has failed is reported elsewhere
        _apart(device, torch.cuda.cudart().cudaHostUnregister, whole.data_ptr())


def _apart(device: torch.device, call: Callable[..., Any], *arguments: int) -> int:
    """CUDA keeps an error for its thread, where torch would raise it at the next kernel."""

    def run() -> int:
        torch.cuda.set_device(device)
        return int(call(*arguments))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
