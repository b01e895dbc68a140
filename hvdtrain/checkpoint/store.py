"""Write a run's checkpoints."""

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint.directory import CheckpointDirectory
from hvdtrain.checkpoint.format import Snapshot, seal, write, write_like
from hvdtrain.checkpoint.gathering import Entry, by_file
from hvdtrain.checkpoint.manifest import STATE
from hvdtrain.checkpoint.tensor_files import TensorFile


class Store(CheckpointDirectory):
    def __init__(
        self, run_folder: Path, run_id: str = "", before_install: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(run_folder, run_id)
        self._before_install = before_install

    def install(self, folder: Path, step: int) -> None:
        self._before_install()
        super().install(folder, step)

    def add(self, step: int, snapshot: Snapshot, facts: dict[str, Any]) -> None:
        """Write a checkpoint. It appears whole or not at all."""
        with self.staging() as folder:
            write(folder, snapshot, {"run": self._run_id, "step": step, **facts})
            self.install(folder, step)

    def add_in_turn(
        self, step: int, outline: Snapshot, tensors: Iterable[Entry], facts: dict[str, Any]
    ) -> Callable[[], None]:
        """Write tensors as they come. Returns what then makes them a checkpoint, as `add` does."""
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(self.staging())
            (folder / STATE).write_text(json.dumps(outline.structure))
            files = {n: TensorFile(folder / n, held) for n, held in by_file(outline).items()}
            for file, name, tensor in tensors:
                files[file].write(name, tensor)
            staged = stack.pop_all()

        def commit() -> None:
            with staged:
                seal(folder, {"run": self._run_id, "step": step, **facts})
                self.install(folder, step)

        return commit

    def amend(self, step: int, structure: Any, facts: dict[str, Any]) -> None:
        """Replace all of a checkpoint but its tensors."""
        with self.staging() as folder:
            facts = {"run": self._run_id, "step": step, **facts}
            write_like(folder, self.path(step), structure, facts)
            self.install(folder, step)
