"""Run a user's metric writer in a process of its own, where it cannot stop or slow training."""

import atexit
import contextlib
import io
import logging
import multiprocessing
import queue
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hvdtrain.activity import phase
from hvdtrain.children import follow_rank, starting_helpers
from hvdtrain.config.targets import build
from hvdtrain.errors import UsageError
from hvdtrain.media import Media
from hvdtrain.monitor.writers import scalars

log = logging.getLogger(__name__)

_MOST_WAITING, _BUILDING_SECONDS, _CLOSING_SECONDS = 10_000, 60, 30


class WriterProcess:
    """`name` is the config key that asks for the writer, and `node` builds it."""

    def __init__(
        self, name: str, node: dict[str, Any], folder: Path, run_id: str, config: dict[str, Any]
    ) -> None:
        self.name = name
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self.name, node), daemon=True)
        with starting_helpers():
            self._process.start()
        atexit.register(self._process.kill)  # or Python would send SIGTERM, and wait
        theirs.close()
        self._calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._calls.put(("open", folder, run_id, config))
        self._refusals: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._pass_on, daemon=True)
        self._thread.start()

    def wait_until_built(self) -> None:
        """Raise a `UsageError` from the writer's constructor, which no retry would mend."""
        with phase(f"starting {self.name}", long_running=True), contextlib.suppress(queue.Empty):
            if refusal := self._refusals.get(timeout=_BUILDING_SECONDS):
                self._process.kill()
                raise UsageError(f"{self.name} cannot start. {refusal}")

    def write(self, line: dict[str, Any]) -> None:
        self._send("write", line["step"], scalars(line))

    def write_media(self, step: int, media: Media) -> None:
        self._send(f"write_{media.kind}", step, media.name, media.content)

    def _send(self, *call: Any) -> None:
        if self._calls.qsize() >= _MOST_WAITING:
            raise OSError(f"it is {_MOST_WAITING:,} lines behind, so newer ones are dropped")
        if self._thread.is_alive():
            self._calls.put(call)

    def close(self, status: str, seconds: float = _CLOSING_SECONDS) -> None:
        self._calls.put(("close", status))
        self._thread.join(seconds)
        if self._thread.is_alive():
            log.warning(
                f"{self.name} has not finished after {seconds:g} s, so it is killed, and may lack "
                "the last metrics. They are in the run folder."
            )
        self._process.join(0 if self._thread.is_alive() else 2)
        self._process.kill()

    def _pass_on(self) -> None:
        refusal = None
        with contextlib.suppress(EOFError, OSError):  # a process that has ended is reported below
            refusal = self._pipe.recv()
        self._refusals.put(refusal)
        method, failing = "", False
        while not refusal and method != "close":
            call = self._calls.get()
            try:
                self._pipe.send(call)
                method, fault = call[0], self._pipe.recv()
            except (EOFError, OSError):
                method, fault, failing = "close", "its process has ended", False
            if fault and not failing:
                log.warning(f"{self.name} failed ({fault}). Training goes on.")
            failing = bool(fault)


def _serve(pipe: Connection, where: str, node: dict[str, Any]) -> None:
    follow_rank()
    writer: Any = None
    opening, method = (), ""
    built, refusal = None, None
    try:
        built = build(node, where)
    except Exception as error:  # any other is reported when it comes again, at "open"
        refusal = str(error) if isinstance(error, UsageError) else None
    with contextlib.suppress(EOFError, OSError):
        pipe.send(refusal)
        while method != "close":
            method, *arguments = pipe.recv()
            opening = tuple(arguments) if method == "open" else opening  # type: ignore[assignment]
            try:
                if writer is None:  # a server that was down at the start gets another chance
                    fresh, built = build(node, where) if built is None else built, None
                    fresh.open(*opening)
                    writer = fresh
                if method == "write_image":
                    arguments[-1] = _as_image(arguments[-1])
                # A writer that is no subclass of Writer may lack the methods for text and images.
                if method in ("write", "close") or (method != "open" and hasattr(writer, method)):
                    getattr(writer, method)(*arguments)
                fault = None
            except Exception as error:
                fault = f"{type(error).__name__}: {error}"
            pipe.send(fault)


def _as_image(png: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(png))
