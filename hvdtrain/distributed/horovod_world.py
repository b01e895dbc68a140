"""The world of a launched job: Horovod carries tensors and, under MPI, mpi4py carries the rest."""

import os
import socket
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdtrain.activity import activity
from hvdtrain.distributed import tuning
from hvdtrain.distributed.launcher import Launcher
from hvdtrain.distributed.world import T, World
from hvdtrain.errors import ReportedError, UsageError

# MPI counts elements in 32 bits.
_BROADCAST_BYTES = 2**30
_POLL_SECONDS, _GPU_SECONDS = 5e-5, 0.5


def _import_horovod() -> Any:
    try:
        import horovod.torch as hvd

        hvd.init  # noqa: B018 - missing when the extension was built for another torch
    except Exception as error:
        raise UsageError(
            f"Horovod does not load with torch {torch.__version__} ({error}). Run: hvdtrain setup"
        ) from error
    return hvd


def has_nccl() -> bool:
    return bool(_import_horovod().nccl_built())


class GlooWorld(World):
    transport = "Gloo"

    def __init__(self) -> None:
        self._start(_import_horovod())
        super().__init__()

    def _start(self, hvd: Any) -> None:
        tuning.tune_horovod()
        hvd.init()
        self._hvd = hvd
        self.rank, self.size, self.local_rank = hvd.rank(), hvd.size(), hvd.local_rank()
        self.has_nccl = bool(hvd.nccl_built())
        self.has_timeline = "HOROVOD_TIMELINE" in os.environ

    def allreduce_async(self, tensor: Tensor, name: str) -> object:
        if self.size == 1:  # which may be on a GPU without NCCL
            return None
        self.bytes_sent += tensor.nbytes * 2 * (self.size - 1) / self.size
        return self._hvd.allreduce_async_(tensor, name=name, op=self._hvd.Sum)

    def reducescatter_async(self, tensor: Tensor, name: str) -> object:
        whole, part = tensor, tensor.view(self.size, -1)[self.rank]
        self.bytes_sent += whole.nbytes - part.nbytes
        # The public calls would allocate their output.
        ops = self._hvd.mpi_ops
        return ops._reducescatter_async(
            whole, part, name, ops.Sum, ops.global_process_set, 1.0, 1.0
        )

    def allgather_async(self, whole: Tensor, part: Tensor, name: str) -> object:
        self.bytes_sent += whole.nbytes * (self.size - 1) / self.size
        if part.dtype == torch.bfloat16:  # which Horovod does not know
            whole, part = whole.view(torch.float16), part.view(torch.float16)
        ops = self._hvd.mpi_ops
        return ops._allgather_async(part, whole, f"{name}.{part.dtype}", ops.global_process_set)

    def alltoall(self, tensor: Tensor, lengths: list[int]) -> Tensor:
        sent = tensor.view(torch.uint8) if len(tensor) else torch.empty(0, dtype=torch.uint8)
        sizes = [length * tensor.itemsize for length in lengths]
        self._await(handle := self._hvd.alltoall_async(sent, sizes, name="shards"))
        received = self._hvd.synchronize(handle)[0]
        return received.view(tensor.dtype) if len(received) else tensor[:0]

    def is_done(self, handle: object) -> bool:
        return handle is None or self._hvd.poll(handle)

    def wait(self, handle: object) -> None:
        if handle is not None:
            self._await(handle)
            self._hvd.synchronize(handle)

    def _await(self, handle: object) -> None:
        with activity.waiting_for_others():
            # synchronize() would spin, on a core that the thread which does the sums may need.
            since = time.monotonic()
            look = since + _GPU_SECONDS
            while not self._hvd.poll(handle):
                # Ever less often, which makes a long wait 1% longer on average.
                time.sleep(min(max(_POLL_SECONDS, (time.monotonic() - since) / 50), 0.005))
                if time.monotonic() > look and torch.cuda.is_initialized():
                    # Sums have a stream of their own, so this one waits for no other rank.
                    activity.gpu_busy = not torch.cuda.current_stream().query()
                    look += _GPU_SECONDS

    def broadcast(self, tensor: Tensor, name: str) -> None:
        # As bytes, since Horovod takes neither bf16 nor bool.
        if tensor.numel():
            for part in tensor.view(-1).view(torch.uint8).split(_BROADCAST_BYTES):
                self.wait(self._hvd.broadcast_async_(part, 0, name=name))

    def exchange(self, value: T) -> list[T]:
        with activity.waiting_for_others():
            return self._hvd.allgather_object(value, name="gather")

    def record_timeline(self, file: Path | None) -> None:
        self._hvd.start_timeline(str(file)) if file else self._hvd.stop_timeline()

    def close(self) -> None:
        self._hvd.shutdown()


class MpiWorld(GlooWorld):
    transport = "MPI"

    def __init__(self, launcher: Launcher) -> None:
        algorithms = tuning.users_algorithms()
        with tuning.tuned_mpi(launcher.size):
            try:
                from mpi4py import MPI
            except (ImportError, RuntimeError) as error:
                raise UsageError(
                    f"mpi4py finds no MPI on {socket.gethostname()} ({error}). Run: hvdtrain setup"
                ) from error
        self._comm = MPI.COMM_WORLD
        self.rank, self.size = self._comm.rank, self._comm.size
        if self.size != launcher.size:
            raise UsageError(
                f"{launcher.size} processes were launched, but MPI sees {self.size}: the launcher "
                f"is not that of {MPI.get_vendor()[0]} in this environment. Start the job with "
                "this environment's horovodrun, or run: hvdtrain setup --system-mpi"
            )
        self._require_same_algorithms(algorithms)
        World.__init__(self)
        self._host_comm = self._comm.Split(self.hosts.index(self.hosts[self.rank]), self.rank)

    def _require_same_algorithms(self, mine: dict[str, str]) -> None:
        """Compare by plain messages, since the first collective would hang if they differed."""
        here, comm, problem = socket.gethostname(), self._comm, ""
        if self.rank:
            comm.send((here, mine), 0)
            problem = comm.recv(source=0)
        else:
            for rank in range(1, self.size):
                there, theirs = comm.recv(source=rank)
                if not problem and (differing := mine.items() ^ theirs.items()):
                    name = min(differing)[0]
                    problem = (
                        f"{name} is {theirs.get(name, 'unset')} on rank {rank} ({there}), but "
                        f"{mine.get(name, 'unset')} on rank 0 ({here}). Set it alike on every "
                        "host, or on none."
                    )
            for rank in range(1, self.size):
                comm.send(problem, rank)
        if problem:
            raise ReportedError(problem, 2) if self.rank else UsageError(problem)

    def connect(self) -> None:
        if hasattr(self, "_hvd"):
            return
        with self.fail_together():
            hvd = _import_horovod()
        with activity.waiting_for_others():
            self._start(hvd)

    def exchange(self, value: T) -> list[T]:
        return _exchange(self._comm, value)

    def exchange_on_host(self, value: T) -> list[T]:
        return _exchange(self._host_comm, value)

    def close(self) -> None:
        if hasattr(self, "_hvd"):
            super().close()


def _exchange(comm: Any, value: T) -> list[T]:
    # A blocking call would spin on a core for as long as the slowest rank takes.
    with activity.waiting_for_others():
        arrival, since = comm.Ibarrier(), time.monotonic()
        while not arrival.Test():
            if (waited := time.monotonic() - since) > 0.002:
                time.sleep(min(waited / 10, 0.05))
        return comm.allgather(value)
