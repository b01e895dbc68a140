"""The ranks that share one copy of a model under FSDP2, as torch.distributed groups."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hvdtrain.activity import activity
from hvdtrain.distributed.advice import gpu_fault
from hvdtrain.distributed.world import LinkError, World
from hvdtrain.errors import UsageError

# The watchdog ends a job that hangs, and names the cause. torch's timeout would only abort it.
_NEVER = timedelta(days=365)


class ShardGroup:
    """All ranks must make it, and close it. `place` is this rank's among the group's `size`."""

    def __init__(self, world: World, device: torch.device, places: list[int]) -> None:
        self.world, self.device, self.places = world, device, places
        self.place, self.size = places[world.rank], max(places) + 1
        self.copies = world.size // self.size
        with world.fail_together():
            if dist.is_initialized():
                raise UsageError(
                    "train.shard=weights starts torch.distributed itself, but this process has "
                    "done so already. Remove that call of init_process_group."
                )
        self._start()
        self._default = self._within = dist.group.WORLD
        if self.copies > 1:
            self._within, self._across = self._subgroup(world.hosts), self._subgroup(places)
        assert self._within
        self.mesh = DeviceMesh.from_group(self._within, device.type)
        # MPI's collectives are much faster than Gloo's. On GPUs, Horovod's could not prefetch.
        self._on_horovod = device.type == "cpu" and self.copies == 1 and world.transport == "MPI"

    def hide(self) -> None:
        """Or torchmetrics, and code that asks `is_initialized`, would begin to communicate."""
        dist.group.WORLD = None

    def close(self) -> None:
        if not gpu_fault():
            self.finish()
        dist.group.WORLD = self._default
        dist.destroy_process_group()

    def allgather(self, whole: Tensor, part: Tensor, async_op: bool = False) -> Any:
        """`part` may be this rank's place in `whole`."""
        if self._on_horovod:
            return self.world.wait(self.world.allgather_async(whole, part, "weights"))
        with self._sending(part.nbytes * (self.size - 1)):
            return dist.all_gather_single(whole, part, group=self._within, async_op=async_op)

    def reducescatter(self, whole: Tensor) -> Tensor:
        """Sum in place, and return this rank's share. The rest of `whole` is overwritten."""
        part = whole.view(self.size, -1)[self.place]
        if self._on_horovod:
            self.world.wait(self.world.reducescatter_async(whole, f"gradients.{whole.dtype}"))
            return part
        with self._sending(part.nbytes * (self.size - 1)):
            dist.reduce_scatter_single(part, whole, group=self._within)
        return part

    def allreduce(self, tensor: Tensor) -> None:
        with self._sending(2 * tensor.nbytes * (1 - 1 / self.size)):
            dist.all_reduce(tensor, group=self._within)

    def sum_over_copies(self, tensor: Tensor) -> None:
        """Sum with the ranks that have this place on the other hosts."""
        if self.copies > 1:
            with self._sending(2 * tensor.nbytes * (1 - 1 / self.copies)):
                dist.all_reduce(tensor, group=self._across)

    def gather(self, part: Tensor, place: int) -> Tensor | None:
        """Return all parts, joined, at one place alone."""
        whole = part.new_empty(self.size, len(part)) if place == self.place else None
        with self._sending(part.nbytes * (place != self.place)):
            rows = None if whole is None else list(whole)
            dist.gather(part, rows, group=self._within, group_dst=place)
        return None if whole is None else whole.view(-1)

    def scatter(self, part: Tensor, whole: Tensor | None, place: int) -> None:
        with self._sending(part.nbytes * (self.size - 1) * (place == self.place)):
            rows = None if whole is None else list(whole.view(self.size, -1))
            dist.scatter(part, rows, group=self._within, group_src=place)

    def finish(self) -> None:
        """Wait for the GPU. Two NCCL communicators that run at once can deadlock."""
        if self.device.type == "cuda":
            with activity.waiting_for_others():
                torch.cuda.synchronize(self.device)

    @contextlib.contextmanager
    def _sending(self, size: float) -> Iterator[None]:
        self.world.bytes_sent += size
        try:
            with activity.waiting_for_others():
                yield
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def _subgroup(self, keys: list[Any]) -> Any:
        members = [[r for r, key in enumerate(keys) if key == own] for own in dict.fromkeys(keys)]
        with self._sending(0):
            return dist.new_subgroups_by_enumeration(members, timeout=_NEVER)[0]

    def _start(self) -> None:
        """Connect over the addresses that the watchdog has found to work."""
        world = self.world
        routes = [route for route in world.allgather(world.route) if route]
        # The ranks on rank 0's host reach it by loopback, which the other hosts cannot use.
        first = next((to for _, to in routes if not to.startswith("127.")), "127.0.0.1")
        own = first if world.hosts[world.rank] == world.hosts[0] else (world.route or [first])[0]
        store, port = None, 0
        with world.fail_together():
            if world.rank == 0:
                listener = socket.create_server((first, 0))
                port = listener.getsockname()[1]
                store = dist.TCPStore(
                    first, port, is_master=True, master_listen_fd=listener.detach()
                )
        port = world.broadcast_object(port)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface(own))
        with self._sending(0):
            dist.init_process_group(
                "nccl" if self.device.type == "cuda" else "gloo",
                store=store or dist.TCPStore(first, port),
                rank=world.rank,
                world_size=world.size,
                timeout=_NEVER,
            )


def _interface(address: str) -> str:
    """Return the interface that the job was told to use, or else the one with `address`."""
    known = psutil.net_if_addrs()
    named = os.environ.get("NCCL_SOCKET_IFNAME", "").split(",")
    if len(named) == 1 and named[0] in known:
        return named[0]
    return next((n for n, all in known.items() if address in {a.address for a in all}), "lo")
