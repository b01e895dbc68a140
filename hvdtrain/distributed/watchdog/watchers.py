"""The watchdog's threads: rank 0 is the hub, and every other rank a spoke.

They use neither MPI nor any disk, and end the process with `os._exit`, since the main thread may
be in a collective that never returns.
"""

import contextlib
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NoReturn

from hvdtrain.activity import activity
from hvdtrain.distributed.watchdog import heartbeat as logic
from hvdtrain.distributed.watchdog import protocol
from hvdtrain.distributed.watchdog.errands import Errands
from hvdtrain.distributed.watchdog.gil_guard import GilGuard
from hvdtrain.distributed.watchdog.heartbeat import Failure, Heartbeat, Limits
from hvdtrain.distributed.world import World
from hvdtrain.text import clipped

PERIOD = 0.5
# A connection that ends after this has timed out, and was not closed by a dying process.
_LONG_SILENCE = protocol.HOST_SECONDS - 5
# The longest that recording a failure may take: the disk may be what is stuck.
_REPORT_SECONDS = 8.0
# Connections that have not shown the token: how many beyond the ranks' own, and for how long.
_MOST_STRANGERS, _STRANGER_SECONDS = 16, 5.0


class Watchdog:
    """`on_failure` shows and records the job's one report. `terminated` tells of a SIGTERM."""

    def __init__(
        self,
        world: World,
        limits: Limits,
        on_failure: Callable[[Failure], None],
        terminated: Callable[[], bool],
    ) -> None:
        self.limits, self._on_failure, self._terminated = limits, on_failure, terminated
        self._rank, self._hosts = world.rank, world.hosts
        self._errands, self._guard = Errands(), GilGuard(alone=world.size == 1)
        self._selector = selectors.DefaultSelector()
        self._closing, self._ending = threading.Event(), threading.Lock()
        self._wake, woken = socket.socketpair()
        self._selector.register(woken, selectors.EVENT_READ, lambda _: None)
        self._progress_count, self._idle, self._leaving = -1, 0.0, False
        # Whether a debugger holds this rank, and whether one holds any rank of the job.
        self._held, self.job_held, self._announcing = False, False, threading.Lock()
        self.is_held: Callable[[], bool] = lambda: False
        self.on_debugger_message: Callable[[int, dict[str, Any]], None] = lambda *_: None
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        # debugpy and PyCharm suspend all threads at a breakpoint, except those marked like this.
        vars(self._thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
        self._arm()

    def fail(self, detail: str, exit_status: int) -> NoReturn:
        """Report this rank's error, unless another's came first, and end the job."""
        self._end(self.describe(detail, exit_status))

    def describe(self, detail: str, exit_status: int) -> Failure:
        self._errands.refresh(with_stack=False, seconds=1)
        return logic.failed(self._rank, self._hosts, self._heartbeat(), detail, exit_status)

    def with_gpu_facts(self, failure: Failure) -> Failure:
        self._errands.refresh(with_stack=False, seconds=1)
        return logic.with_gpu_facts(failure, self._known_heartbeats(), self._hosts)

    def note_shown(self, failure: Failure) -> None:
        """The report is on the screen, and is yet to be recorded."""

    def announce(self) -> None:
        """Tell the GIL guard and the other ranks how this one is. Any thread may call this."""
        with self._announcing:
            self._held = self.is_held()
            self._arm()
            self._send_heartbeat()

    def tell_debugger(self, rank: int, message: dict[str, Any]) -> None:
        """Call `on_debugger_message` on `rank`. This rank or that one must be rank 0."""
        if rank == self._rank:
            self.on_debugger_message(rank, message)
        elif line := self._line_to(rank):
            line.send({"debugger": message})

    def _known_heartbeats(self) -> dict[int, Heartbeat]:
        return {self._rank: self._heartbeat()}

    def close(self) -> None:
        self._closing.set()
        self._wake.close()
        self._thread.join()
        self._guard.close()
        self._errands.close()
        for key in list(self._selector.get_map().values()):
            getattr(key.fileobj, "socket", key.fileobj).close()  # type: ignore[union-attr]
        self._selector.close()

    def expect_goodbyes(self) -> None:
        """From now on a closed connection is a rank that has finished."""
        self._leaving = True

    def _run(self) -> None:
        last = time.monotonic() - PERIOD
        while not self._closing.is_set():
            for key, _ in self._selector.select(max(0.0, last + PERIOD - time.monotonic())):
                key.data(key.fileobj)
            if (now := time.monotonic()) - last >= PERIOD:
                # Capped, so that suspending the whole job is not taken for a hang.
                elapsed, last = min(now - last, 4 * PERIOD), now
                count = activity.progress_count
                is_idle = count == self._progress_count and not (self._held or self.job_held)
                self._idle = self._idle + elapsed if is_idle else 0.0
                self._progress_count = count
                self._errands.refresh(with_stack=bool(self._idle))
                self.announce()
                self._tick(elapsed)

    def _arm(self) -> None:
        alone, hang = len(self._hosts) == 1, self.limits.silence(self._held)
        # With other ranks, the stack must be out before rank 0 ends the job.
        self._guard.feed(hang + 5 if alone else max(hang - 1.5, 3 * PERIOD))

    def _tick(self, elapsed: float) -> None:
        raise NotImplementedError

    def _send_heartbeat(self) -> None:
        raise NotImplementedError

    def _line_to(self, rank: int) -> protocol.Line | None:
        raise NotImplementedError

    def _heartbeat(self) -> Heartbeat:
        now = Heartbeat(activity.step, activity.phase, 0.0, activity.long_running, activity.waiting)
        # Read after the state, so that the idle time of one state is never given to the next.
        if activity.progress_count == self._progress_count:
            now.idle = self._idle
        now.gpu_busy, now.nccl_warnings = activity.gpu_busy, self._errands.nccl_warnings
        now.examples, now.stop_requested = clipped(activity.examples), activity.stop_requested
        now.stack = clipped(self._errands.stack()) if now.idle else ""
        now.held = self._held
        return now

    def _end(self, failure: Failure) -> NoReturn:
        self._ending.acquire()  # never released: a later failure waits here for the exit
        recording = threading.Thread(target=self._on_failure, args=(failure,), daemon=True)
        recording.start()
        recording.join(_REPORT_SECONDS)
        self._exit(failure.exit_status)

    def _exit(self, status: int) -> NoReturn:
        os._exit(status)


class Hub(Watchdog):
    def start(self, server: socket.socket | None, endpoint: protocol.Endpoint | None) -> None:
        self._endpoint = endpoint
        self._ranks: dict[protocol.Line, int] = {}
        self._strangers: dict[protocol.Line, float] = {}
        self._heartbeats = [Heartbeat() for _ in self._hosts]
        self._unheard = [0.0 for _ in self._hosts]
        self._noted = 0.0
        if server:
            self._selector.register(server, selectors.EVENT_READ, self._accept)
        self._thread.start()

    def note_shown(self, failure: Failure) -> None:
        # MPI may abort this rank while it records, and that must not become a second report.
        for line in list(self._ranks) if self._ending.locked() else ():
            line.send({"shown": failure.exit_status})

    def _known_heartbeats(self) -> dict[int, Heartbeat]:
        return dict(enumerate(self._heartbeats)) | super()._known_heartbeats()

    def _accept(self, server: socket.socket) -> None:
        assert self._endpoint
        with contextlib.suppress(OSError):
            line = protocol.Line(server.accept()[0])
            line.send(self._endpoint.greeting)
            self._selector.register(line, selectors.EVENT_READ, self._hear)
            self._strangers[line] = 0.0
        if len(self._strangers) + len(self._ranks) >= len(self._hosts) + _MOST_STRANGERS:
            self._drop(next(iter(self._strangers)))

    def _drop(self, line: protocol.Line) -> None:
        self._strangers.pop(line, None)
        self._selector.unregister(line)
        line.socket.close()

    def _hear(self, line: protocol.Line) -> None:
        if line not in self._ranks and line not in self._strangers:
            return  # dropped since the selector answered
        messages = line.receive()
        if messages and line not in self._ranks and not self._admit(line, messages.pop(0)):
            messages = None
        if messages is None:
            self._drop(line)
            if (rank := self._ranks.pop(line, None)) is not None and not self._leaving:
                if self._terminated():
                    self._exit(1)
                if (seconds := self._unheard[rank]) > _LONG_SILENCE:
                    lost = [r for r, unheard in enumerate(self._unheard) if unheard > seconds - 2]
                    self._end(
                        logic.silent(lost, self._hosts, _fresh(self._heartbeats[rank]), seconds)
                    )
                self._end(logic.died(rank, self._hosts, _fresh(self._heartbeats[rank])))
            return
        for message in messages:
            if "exit" in message:
                self._exit(message["exit"])
            if "failure" in message:
                self._end(Failure(**message["failure"]))
            if "debugger" in message:
                self.on_debugger_message(self._ranks[line], message["debugger"])
                continue
            self._heartbeats[self._ranks[line]] = Heartbeat(**message)
            self._unheard[self._ranks[line]] = 0.0

    def _admit(self, line: protocol.Line, hello: dict[str, Any]) -> bool:
        assert self._endpoint
        if self._endpoint.admits(hello):
            self._ranks[line] = hello["rank"]
            del self._strangers[line]
        return line in self._ranks

    def _line_to(self, rank: int) -> protocol.Line | None:
        return next((line for line, r in list(self._ranks.items()) if r == rank), None)

    def _send_heartbeat(self) -> None:
        self._heartbeats[0] = self._heartbeat()
        if stop := any(heartbeat.stop_requested for heartbeat in self._heartbeats):
            activity.stop_requested = True
        self.job_held = any(heartbeat.held for heartbeat in self._heartbeats)
        news = {"step": activity.step, "phase": activity.phase, "stop_requested": stop}
        for line in list(self._ranks):
            line.send(news | {"held": self._held, "job_held": self.job_held})

    def _tick(self, elapsed: float) -> None:
        self._unheard = [0.0, *(seconds + elapsed for seconds in self._unheard[1:])]
        self._strangers = {line: age + elapsed for line, age in self._strangers.items()}
        for line in [line for line, age in self._strangers.items() if age > _STRANGER_SECONDS]:
            self._drop(line)
        if failure := logic.verdict(self._heartbeats, self._unheard, self._hosts, self.limits):
            self._end(failure)
        self._mention_long_work()

    def _mention_long_work(self) -> None:
        working = [(p.idle, rank) for rank, p in enumerate(self._heartbeats) if not p.waiting]
        idle, rank = max(working, default=(0.0, 0))
        if idle < 30:
            self._noted = 0.0
        elif idle > 2 * self._noted:
            self._noted = idle
            place = self._heartbeats[rank].place
            host = self._hosts[rank]
            self._errands.say(f"Rank {rank} ({host}) has been {place} for {idle:.0f} s.")

    def _exit(self, status: int) -> NoReturn:
        for line in list(self._ranks):
            line.send({"exit": status})
        os._exit(status)


class Spoke(Watchdog):
    def start(self, line: protocol.Line) -> None:
        self._line, self._first, self._unheard = line, Heartbeat(), 0.0
        self._shown: int | None = None
        self._selector.register(line, selectors.EVENT_READ, self._hear)
        self._thread.start()

    def fail(self, detail: str, exit_status: int) -> NoReturn:
        failure = self.describe(detail, exit_status)
        self._line.send(asdict(self._heartbeat()))
        self._line.send({"failure": asdict(failure)})
        time.sleep(_REPORT_SECONDS + 2)  # rank 0 ends the job, unless it is lost too
        self._end(failure)

    def _hear(self, line: protocol.Line) -> None:
        messages = line.receive()
        if messages is None:
            self._selector.unregister(line)
            line.socket.close()
            if not self._leaving:
                if self._terminated():
                    self._exit(1)
                if self._unheard > _LONG_SILENCE:
                    self._lose_rank_0(self._silence())
                self._lose_rank_0(logic.died(0, self._hosts, _fresh(self._first)))
        for message in messages or []:
            if "exit" in message:
                self._exit(message["exit"])
            if "shown" in message:
                self._shown = message["shown"]
                continue
            if "debugger" in message:
                self.on_debugger_message(0, message["debugger"])
                continue
            self.job_held = message.pop("job_held")
            self._first, self._unheard = Heartbeat(**message), 0.0
            if self._first.stop_requested:
                activity.stop_requested = True

    def _line_to(self, rank: int) -> protocol.Line:
        return self._line

    def _send_heartbeat(self) -> None:
        self._line.send(asdict(self._heartbeat()))

    def _tick(self, elapsed: float) -> None:
        self._unheard += elapsed
        limit = self.limits.silence(self._first.held)
        # Later than rank 0 would speak of this rank: if a link is cut, it can record the report.
        if self._unheard > limit + 2 + (_REPORT_SECONDS if self._shown else 0):
            self._lose_rank_0(self._silence())

    def _silence(self) -> Failure:
        return logic.silent([0], self._hosts, _fresh(self._first), self._unheard)

    def _lose_rank_0(self, failure: Failure) -> NoReturn:
        if self._shown is not None:
            self._exit(self._shown)
        # Rank 1 speaks first, and the launcher then ends the rest. If it cannot, each host does.
        if self._rank > 1:
            leads_host = self._hosts.index(self._hosts[self._rank]) == self._rank
            time.sleep(3 if leads_host else 5)
            if not leads_host or self._terminated():
                self._exit(1)
        # A frozen rank 0 is woken to be killed, and must not give a second report.
        self._line.send({"exit": 1})
        self._end(failure)


def _fresh(heartbeat: Heartbeat) -> Heartbeat:
    """Steps may be quicker than heartbeats, but no rank is a whole step behind this one."""
    return heartbeat if heartbeat.step + 1 >= activity.step else Heartbeat(activity.step, "")


def start_watchdog(
    world: World,
    limits: Limits,
    on_failure: Callable[[Failure], None],
    terminated: Callable[[], bool],
) -> Watchdog:
    """Connect every rank to rank 0. All ranks must call this."""
    endpoint = None
    watchdog: Watchdog
    if world.rank == 0:
        server, endpoint = protocol.listen(world.hosts) if world.size > 1 else (None, None)
        watchdog = hub = Hub(world, limits, on_failure, terminated)
        hub.start(server, endpoint)
    endpoint = world.broadcast_object(endpoint)
    with world.fail_together():
        if world.rank:
            assert endpoint
            watchdog = spoke = Spoke(world, limits, on_failure, terminated)
            line = protocol.call(endpoint, world.rank)
            world.route = line.socket.getsockname()[0], line.socket.getpeername()[0]
            spoke.start(line)
    return watchdog
