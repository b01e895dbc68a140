"""Load planned microbatches, in this process or in workers, with the same result."""

import contextlib
import functools
import hashlib
import itertools
import logging
import pickle
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from hvdtrain.activity import activity, phase
from hvdtrain.children import follow_rank, fork_server
from hvdtrain.data.plan import Microbatch
from hvdtrain.data.reading import RETRIED, LoadedBatch, Reader
from hvdtrain.data.source import Source
from hvdtrain.data.transfer import check_fields, to_device
from hvdtrain.distributed.tuning import keep_some_freed_memory
from hvdtrain.errors import MAY_PASS, JobError, UsageError
from hvdtrain.text import some

log = logging.getLogger(__name__)

# The name of a source, and a microbatch of it.
Request = tuple[str, Microbatch]

_ENDED_AT_ONCE = (
    "A loader worker exited as it started. Fix the error that it printed above, or set "
    "loader.workers=0."
)


@dataclass(frozen=True)
class LoaderOptions:
    """How one rank loads. `threads` is for each worker; the last two are the keys of `batch`."""

    device: torch.device
    seed: int
    workers: int = 0
    prefetch: int = 2
    threads: int = 1
    keep_on_host: Sequence[str] = ()
    split: int = 1

    def for_a_sample(self, split: int) -> "LoaderOptions":
        """Still in a worker: a dataset that opens a file here could not be sent to one later."""
        return replace(self, workers=min(self.workers, 1), split=split)


class WorkerError(UsageError):
    """Loader workers cannot start."""


def load(
    source: Source,
    microbatches: Iterable[Microbatch],
    how: LoaderOptions,
    skip_unreadable: bool = False,
    keep_host_copy: bool = False,
) -> Generator[LoadedBatch, None, None]:
    """Yield the microbatches on the device, in order. Closing the generator ends its workers."""
    with contextlib.closing(Loader({"": source}, how)) as loader:
        yield from loader.load("", microbatches, skip_unreadable, keep_host_copy)


class Loader:
    """Loads from named sources, one pass at a time, with one set of workers until `close`."""

    def __init__(self, sources: dict[str, Source], how: LoaderOptions) -> None:
        self._readers = _Readers({n: Reader(s, how.seed, how.split) for n, s in sources.items()})
        self._sources, self._how, self._asked = sources, how, _Asked()
        self._data_loader: DataLoader[Any] | None = None
        self._stream: Any = None
        self._digests: dict[str, bytes | None] = {}

    def load(
        self,
        name: str,
        microbatches: Iterable[Microbatch],
        skip_unreadable: bool = False,
        keep_host_copy: bool = False,
    ) -> Generator[LoadedBatch, None, None]:
        """Yield the microbatches on the device, in order."""
        source, how = self._sources[name], self._how
        expected, asked = itertools.tee(microbatches)
        read = self._from_workers if how.workers else self._from_here
        # Evaluation and prediction may have other fields.
        unchecked = source.where == "data.train"
        with contextlib.closing(read((name, each) for each in asked)) as stream:
            for microbatch in expected:
                numbers = f"numbers {some(map(source.number, microbatch.examples), 16)}"
                activity.examples = numbers
                loaded = next(stream)
                activity.examples = loaded.names or numbers
                if loaded.outage:
                    raise loaded.outage
                if loaded.unreadable and not skip_unreadable:
                    raise _unreadable(source, loaded)
                if unchecked and loaded.batches:
                    check_fields(loaded.batches[0], how.keep_on_host)
                    unchecked = False
                loaded.on_host = loaded.batches if keep_host_copy else None
                loaded.batches = [
                    to_device(b, how.device, how.keep_on_host) for b in loaded.batches
                ]
                yield loaded

    def follow_changes(self, name: str) -> None:
        """Before a pass: end the workers unless their copy of that dataset is still true."""
        before = self._digests.get(name) if self._data_loader is not None else None
        if self._how.workers and not (before and before == _digest(self._sources[name])):
            self.close()
            # New workers copy every dataset as it is now.
            self._digests = {each: _digest(source) for each, source in self._sources.items()}

    def close(self) -> None:
        """End the workers. A later pass would start new ones."""
        stream, self._stream, self._data_loader = self._stream, None, None
        if stream is not None:
            stream._shutdown_workers()
            for worker in stream._workers:
                worker.kill()  # torch ends a stuck one by SIGTERM, which ours leave to the rank

    def _from_here(self, asked: Iterable[Request]) -> Generator[LoadedBatch, None, None]:
        for request in asked:
            loaded = self._readers[request]
            yield loaded.pin_memory() if self._how.device.type == "cuda" else loaded

    def _from_workers(self, asked: Iterable[Request]) -> Generator[LoadedBatch, None, None]:
        self._asked.requests = asked
        if self._data_loader is not None and not all(w.is_alive() for w in self._stream._workers):
            log.warning("A loader worker was killed while it was idle. New workers replace it.")
            self.close()
        stream = self._start() if self._data_loader is None else iter(self._data_loader)
        try:
            yield from stream
        except RuntimeError as error:
            # A small dataset fits in the pipe, which then does not break.
            if any(worker.exitcode == 2 for worker in self._stream._workers):
                raise WorkerError(_ENDED_AT_ONCE) from error
            raise
        finally:
            # The next pass would have to wait for what they are still reading.
            if self._stream is not None and self._stream._tasks_outstanding:
                self.close()

    def _start(self) -> Any:
        how = self._how
        with warnings.catch_warnings(), phase("starting loader workers", long_running=True):
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                self._readers,
                batch_size=None,
                sampler=self._asked,
                collate_fn=_unchanged,
                num_workers=how.workers,
                prefetch_factor=how.prefetch,
                pin_memory=how.device.type == "cuda",
                persistent_workers=True,
                multiprocessing_context=fork_server(),
                worker_init_fn=functools.partial(_start_worker, how.threads),
                generator=torch.Generator(),
            )
            try:
                self._stream, self._data_loader = iter(loader), loader
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                where = " or ".join(source.where for source in self._sources.values())
                raise WorkerError(
                    f"{where} cannot be sent to loader workers: {error}. Open files in "
                    "__getitem__ and keep no lambdas on the dataset, or set loader.workers=0."
                ) from error
            except BrokenPipeError as error:
                raise WorkerError(_ENDED_AT_ONCE) from error
        return self._stream


class _Readers(Dataset[LoadedBatch]):
    def __init__(self, readers: dict[str, Reader]) -> None:
        self._readers = readers

    def __getitem__(self, request: Request) -> LoadedBatch:
        name, microbatch = request
        return self._readers[name][microbatch]


class _Asked:
    """A DataLoader's sampler cannot be replaced, so this one changes with each pass."""

    requests: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests)


def _digest(value: object) -> bytes | None:
    digest = hashlib.sha256()
    try:
        pickle.dump(value, SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
    except Exception:  # a lock or a shared value can be pickled only as a worker starts
        return None
    return digest.digest()


def _unreadable(source: Source, loaded: LoadedBatch) -> JobError:
    index, reason = next(iter(loaded.unreadable.items()))
    allowance = ", or allow some with loader.max_unreadable" * (loaded.microbatch.epoch >= 0)
    problem = f"{loaded.failure}{source.where} cannot read example {source.name(index)} ({reason})."
    if reason.endswith(RETRIED):
        return JobError(f"{problem} {MAY_PASS}")
    return UsageError(f"{problem} Fix or remove it{allowance}.")


def _unchanged(loaded: Any) -> Any:
    return loaded


def _start_worker(threads: int, _number: int) -> None:
    torch.set_num_threads(threads)
    keep_some_freed_memory()
    follow_rank()
    sys.excepthook = _unless_rank_has_gone


def _unless_rank_has_gone(kind: type[BaseException], *details: Any) -> None:
    """The thread that hands tensors over would add its traceback below a failed job's report."""
    if not issubclass(kind, ConnectionError | EOFError):
        sys.__excepthook__(kind, *details)
