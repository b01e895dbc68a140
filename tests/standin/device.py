"""The device's state: streams, waits, and an assert that has fired.

Nothing really runs asynchronously. A use that would be a race on a GPU raises `RaceError`.
"""

import collections
import os
import sys
import time
import traceback
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef

ASSERT = "device-side assert triggered"
# Each wait of the host for the device so far, as (what, file, line).
waits = []
# Each copy between the two so far, as (to the device, the host's side is pinned, bytes, file).
copies = []
# The size given to each cudaHostRegister so far, and 0 for each cudaHostUnregister.
registered = []
# The storages that a collective is working on, with its name.
in_flight = {}
# The streams on which torch.distributed has run a collective since the last `synchronize`.
unfinished = set()
asserted = False
# While this is set, the stream never finishes, as with a kernel that hangs.
stalled = False

# For each storage that was made on a side stream. The weak reference reserves its address.
_Origin = collections.namedtuple("Origin", "storage stream issued users")
_origins = {}


class RaceError(RuntimeError):
    pass


def fire_assert(message):
    global asserted
    asserted = True
    print(f"block: [0,0,0], thread: [0,0,0] Assertion `{message}` failed.", file=sys.stderr)


def raise_if_asserted():
    if asserted:
        raise getattr(torch, "AcceleratorError", RuntimeError)(f"CUDA error: {ASSERT}")


def wait(what):
    """Note a wait. As in CUDA, this is where the host learns of a kernel's error."""
    raise_if_asserted()
    waits.append((what, *caller()))


def caller():
    """Return the innermost file and line that are neither torch's nor the stand-in's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if "/standin/" not in file and "/torch/" not in file:
            return file, line
    return "", 0


class Stream:
    def __init__(self, device=None, priority=0):
        self.issued, self.seen = 0, {}
        # FSDP2 keeps its tensors alive until an event, and so needs no record_stream.
        self.is_fsdps = ".fsdp." in sys._getframe(1).f_globals["__name__"]

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self):
        (event := Event()).record(self)
        return event

    def is_capturing(self):
        return False

    def wait_event(self, event):
        raise_if_asserted()
        for stream, issued in event.covers.items():
            self.seen[stream] = max(self.seen.get(stream, 0), issued)

    def synchronize(self):
        wait("Stream.synchronize")

    def query(self):
        raise_if_asserted()
        return not stalled


class Event:
    def __init__(self, enable_timing=False):
        self._time = self._waits = None
        self.covers = {}

    def record(self, stream=None):
        stream = stream or streams[-1]
        self.covers = {**stream.seen, stream: stream.issued}
        self._time, self._waits = time.perf_counter(), len(waits)

    def synchronize(self):
        if len(waits) == self._waits:  # a wait since then has completed it
            wait("Event.synchronize")

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000


# The default stream, and above it those of the open `torch.cuda.stream` blocks.
streams = [Stream()]


def synchronize(which=None):
    wait("synchronize")
    unfinished.clear()
    for key in [key for key, origin in _origins.items() if origin.stream.is_fsdps]:
        del _origins[key]


def storage_of(tensor):
    return tensor.untyped_storage()._cdata


def record_stream(tensor, stream):
    if origin := _origins.get(storage_of(tensor)):
        origin.users.add(stream)
        # torch records an event when it frees such a tensor, in a destructor, which may not throw.
        weakref.finalize(tensor, lambda: asserted and os.abort())


def check_use(name, tensors):
    """Refuse an operation on memory that another stream or a collective may be using."""
    current = streams[-1]
    for key in map(storage_of, tensors) if _origins or in_flight else ():
        if key in in_flight:
            raise RaceError(f"{name} uses a tensor while the collective {in_flight[key]} has it")
        if (origin := _origins.get(key)) and origin.stream is not current:
            if current.seen.get(origin.stream, 0) < origin.issued:
                raise RaceError(f"{name} uses another stream's tensor without wait_stream")
            if current not in origin.users and not origin.stream.is_fsdps:
                raise RaceError(f"{name} uses another stream's tensor without record_stream")


def note_results(tensors):
    current = streams[-1]
    current.issued += 1
    if current is streams[0]:
        return
    for key in [key for key, origin in _origins.items() if origin.storage.expired()]:
        del _origins[key]
    for tensor in tensors:
        storage = StorageWeakRef(tensor.untyped_storage())
        _origins[storage_of(tensor)] = _Origin(storage, current, current.issued, set())
