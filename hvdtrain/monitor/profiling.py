"""`profile`: a torch profiler trace from each chosen rank, and Horovod's timeline if asked for."""

import gzip
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch

from hvdtrain.activity import phase
from hvdtrain.config.schema import ProfileConfig
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.files import replace_file

log = logging.getLogger(__name__)


def check_timeline(settings: ProfileConfig, world: World) -> None:
    if settings.timeline and world.size == 1:
        raise UsageError(
            "profile.timeline records what the ranks exchange, but this job has one rank. Start "
            "it with horovodrun -np 2 or more, or set profile.timeline=false."
        )
    if settings.timeline and not world.has_timeline:
        raise UsageError(
            "profile.timeline can be switched on only when Horovod starts, and an earlier run in "
            "this process has started it. Start this run by itself, or set profile.timeline=false."
        )


class Profiler:
    """`folder` is None except on rank 0, which writes everyone's files."""

    def __init__(
        self, settings: ProfileConfig, world: World, on_gpu: bool, folder: Path | None
    ) -> None:
        self._steps, self._chosen = settings.steps, world.rank in settings.ranks
        self._world, self._on_gpu, self._folder = world, on_gpu, folder
        self._timeline, self._running = settings.timeline, False
        self._trace: Any = None

    def before(self, step: int) -> None:
        if self._running or not self._steps or not self._steps[0] <= step <= self._steps[1]:
            return
        self._running = True
        with phase("profiling", long_running=True):
            try:
                if self._folder:
                    self._folder.mkdir(exist_ok=True)
                    if self._timeline:
                        self._world.record_timeline(self._folder / "horovod.json")
            except (OSError, ValueError) as error:
                log.warning(f"The profile cannot be recorded in full ({error}). Training goes on.")
            if self._chosen:
                kinds = torch.profiler.ProfilerActivity
                activities = [kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU]
                self._trace = torch.profiler.profile(activities=activities, record_shapes=True)
                self._trace.start()

    def after(self, step: int) -> None:
        if self._running and step >= self._steps[1]:
            self.stop()

    def stop(self) -> None:
        if not self._running:
            return
        self._running = False
        with phase("profiling", long_running=True):
            if self._folder and self._timeline:
                self._world.record_timeline(None)
            traces = self._world.allgather(self._exported() if self._chosen else None)
            try:
                for rank, trace in enumerate(traces):
                    if trace and self._folder:
                        replace_file(self._folder / f"rank{rank}.json.gz", trace)
                log.info(f"The profile is in {self._folder}.")
            except OSError as error:
                log.warning(f"The profile cannot be written ({error}). Training goes on.")

    def _exported(self) -> bytes:
        self._trace.stop()
        with tempfile.TemporaryDirectory(prefix="hvdtrain-") as scratch:
            self._trace.export_chrome_trace(f"{scratch}/trace.json")
            return gzip.compress(Path(scratch, "trace.json").read_bytes(), 3)
