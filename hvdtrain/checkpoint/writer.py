"""Write checkpoints in the background, one at a time."""

import logging
import threading
from collections.abc import Callable

from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.store import Store
from hvdtrain.config.checks import metric_mode
from hvdtrain.config.schema import Config

log = logging.getLogger(__name__)


class BackgroundWriter:
    """`failure` says why the latest write failed, or is None."""

    def __init__(self, store: Store, config: Config, on_saved: Callable[[int], None]) -> None:
        self._store, self._config, self._on_saved = store, config, on_saved
        self._thread: threading.Thread | None = None
        self.failure: str | None = None

    def save(self, step: int, take: Callable[[], Snapshot], score: float | None) -> None:
        # Waiting first keeps one snapshot in memory, not two.
        self.wait()
        self._thread = threading.Thread(target=self._write, args=(step, take(), score), daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        if self._thread:
            self._thread.join(seconds)

    def _write(self, step: int, snapshot: Snapshot, score: float | None) -> None:
        config = self._config
        try:
            facts = {"metric": config.eval.metric, "mode": metric_mode(config), "score": score}
            self._store.add(step, snapshot, facts)
        except Exception as error:
            self.failure = f"The checkpoint of step {step} could not be written: {error}."
            log.error(
                f"{self.failure} Older checkpoints are untouched. Free some space in "
                f"{self._store.folder}, or work since the last one will be lost."
            )
            return
        self.failure = None
        self._on_saved(step)
        try:
            self._store.prune(config.checkpoint)
        except OSError as error:
            log.warning(f"Old checkpoints could not be deleted: {error}.")
