"""Read and collate one microbatch's examples, and tell which of them are at fault."""

import contextlib
import itertools
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import Dataset

from hvdtrain.activity import activity
from hvdtrain.data.plan import EVALUATION, Microbatch
from hvdtrain.data.source import Source
from hvdtrain.data.transfer import pinned
from hvdtrain.errors import FetchError, JobError, UsageError, is_out_of_memory, is_transient
from hvdtrain.seeding import derive, reseed
from hvdtrain.text import clipped

# The waits before each further try, in seconds.
_RETRIES = (0.1, 0.5, 2.0)
# How the reason for an unreadable example ends, if the fault may still pass.
RETRIED = f", in {len(_RETRIES) + 1} tries"


@dataclass
class LoadedBatch:
    """A microbatch without its unreadable examples, as a collated batch for each of its pieces."""

    microbatch: Microbatch
    batches: list[Any] = field(default_factory=list)
    # The examples of each batch, and what a failure's report calls them all.
    pieces: list[list[int]] = field(default_factory=list)
    names: str = ""
    unreadable: dict[int, str] = field(default_factory=dict)
    failure: str = ""
    # Why a remote shard could not be fetched, which is no fault of its examples.
    outage: JobError | None = None
    seconds: float = 0.0
    processor_seconds: float = 0.0
    # The batches as they were before they went to the device, if that was asked for.
    on_host: list[Any] | None = None

    def share(self, piece: int) -> float:
        """Return a piece's share of the examples."""
        return len(self.pieces[piece]) / sum(map(len, self.pieces))

    def pin_memory(self) -> "LoadedBatch":
        self.batches = pinned(self.batches)
        return self

    def note_unreadable(self, index: int, error: BaseException, where: str = "") -> None:
        reason = "".join(traceback.format_exception_only(error)).strip()
        self.unreadable[index] = where + clipped(reason, 1000) + RETRIED * is_transient(error)
        if not (self.failure or isinstance(error, OSError | UsageError)):
            self.failure = clipped("".join(traceback.format_exception(error)))


class Reader(Dataset[LoadedBatch]):
    def __init__(self, source: Source, seed: int, split: int) -> None:
        self.source, self.seed, self.split = source, seed, split

    def __getitem__(self, microbatch: Microbatch) -> LoadedBatch:
        loaded = LoadedBatch(microbatch)
        started, used = time.perf_counter(), time.thread_time()
        if microbatch.epoch != EVALUATION:
            self._part(microbatch).set_epoch(microbatch.data_epoch, self.seed)
        # Named here, since the watchdog's thread must not call the dataset while it is in use.
        with contextlib.suppress(Exception):
            activity.examples = loaded.names = self.source.names(microbatch.examples)
        try:
            examples, anew = self._read(loaded), False
            while not self._collate_pieces(loaded, examples, anew):
                anew = True
        except FetchError as error:
            loaded.outage = error
        loaded.seconds = time.perf_counter() - started
        loaded.processor_seconds = time.thread_time() - used
        return loaded

    def _part(self, microbatch: Microbatch) -> Source:
        return self.source.locate(microbatch.examples[0])[0]

    def _read(self, loaded: LoadedBatch) -> dict[int, Any]:
        """All share one set of waits, or an outage would take long enough to pass for a hang."""
        examples, errors = {}, dict[int, BaseException]()
        epoch, left = loaded.microbatch.data_epoch, loaded.microbatch.examples
        for wait in (*_RETRIES, None):
            for index in left:
                example, error = _tried(partial(self._example, epoch, index))
                if error:
                    errors[index] = error
                else:
                    examples[index] = example
                    errors.pop(index, None)
            if wait is None or not (left := [i for i in errors if is_transient(errors[i])]):
                break
            time.sleep(wait)
            activity.progress_count += 1
        for index, error in errors.items():
            loaded.note_unreadable(index, error)
        return examples

    def _example(self, epoch: int, index: int) -> Any:
        part, own = self.source.locate(index)
        reseed(derive(self.seed, "example", epoch, self.source.number(index)))
        return part.read(own)

    def _collate_pieces(self, loaded: LoadedBatch, examples: dict[int, Any], anew: bool) -> bool:
        """Fill `loaded`, or else take out the examples that fail to collate and return False."""
        microbatch, collate = loaded.microbatch, self._part(loaded.microbatch).collate
        readable = [index for index in microbatch.examples if index in examples]
        loaded.pieces, loaded.batches = in_pieces(readable, self.split), []

        def collated(number: int, indices: list[int], anew: bool) -> Any:
            # A collate that has failed may have changed the examples that it was given.
            epoch = microbatch.data_epoch
            items = [self._example(epoch, i) if anew else examples[i] for i in indices]
            reseed(derive(self.seed, "collate", *microbatch.place(number)))
            return self._with_reference(collate(items), indices)

        for number, piece in enumerate(loaded.pieces):
            batch, error = _tried(partial(collated, number, piece, anew))
            if is_transient(error):
                batch, error = _tried(partial(collated, number, piece, True), _RETRIES)
            if not error:
                loaded.batches.append(batch)
                continue
            others = self.source.siblings(piece[0])
            if not (odd := _odd_ones(piece, others, partial(collated, number, anew=True))):
                raise error if isinstance(error, Exception) else RuntimeError(repr(error))
            for index, cause in odd.items():
                loaded.note_unreadable(index, cause, "in collate, ")
                del examples[index]
            return False
        return True

    def _with_reference(self, batch: Any, indices: list[int]) -> Any:
        places = list(map(self.source.locate, indices))
        if (rows := places[0][0].reference) is None:
            return batch
        return batch, torch.from_numpy(rows[[index for _, index in places]])


def in_pieces(examples: list[int], count: int) -> list[list[int]]:
    """Cut into `count` runs of nearly one length, or into fewer if there are too few examples."""
    count = min(count, len(examples))
    edges = [-(-len(examples) * number // count) for number in range(count)]
    return [examples[start:end] for start, end in itertools.pairwise([*edges, len(examples)])]


def _tried(
    call: Callable[[], Any], waits: tuple[float, ...] = ()
) -> tuple[Any, BaseException | None]:
    """Return a result or an error, after a further try for each wait if the fault may pass."""
    try:
        return call(), None
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        if isinstance(error, MemoryError | FetchError) or is_out_of_memory(repr(error)):
            raise
        if not (waits and is_transient(error)):
            return None, error
    time.sleep(waits[0])
    activity.progress_count += 1
    return _tried(call, waits[1:])


def _odd_ones(
    piece: list[int], others: range, collate: Callable[[list[int]], Any]
) -> dict[int, BaseException]:
    """Return the examples that fail alone, or beside what most others are like, with the errors.

    Where none can be told from the rest, the fault is in `collate` itself, and none is returned.
    """
    # Each is tried beside itself, since a collate may need more than one.
    alone = {index: _tried(partial(collate, [index, index]))[1] for index in piece}
    if failing := {index: error for index, error in alone.items() if error}:
        return failing if len(failing) < len(piece) or len(piece) == 1 else {}
    # Two that disagree need others to tell which is the odd one.
    voters = list(dict.fromkeys([*piece, *others[: max(0, 5 - len(piece))]]))
    for usual in piece[:4]:
        beside = {index: _tried(partial(collate, [usual, index]))[1] for index in voters}
        if 2 * len(odd := {i: error for i, error in beside.items() if error}) < len(voters):
            return {index: error for index, error in odd.items() if index in piece}
    return {}
