"""Find the checkpoints that a user means, in a run folder or a mirror, and read them."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint.backup.reading import is_mirror, reading_mirror
from hvdtrain.checkpoint.directory import CheckpointDirectory
from hvdtrain.checkpoint.format import Snapshot
from hvdtrain.checkpoint.lineage import current
from hvdtrain.checkpoint.manifest import MANIFEST, DamagedError, opened
from hvdtrain.checkpoint.retention import best_of
from hvdtrain.checkpoint.run_folder import SUMMARY, RunFolder
from hvdtrain.errors import UsageError
from hvdtrain.files import cache_folder
from hvdtrain.text import some

log = logging.getLogger(__name__)

_TRIES = 5


def read_checkpoints(run: str, which: str = "last", count: int = 1) -> Iterator[Snapshot]:
    """Yield `count` checkpoints up to the last, the best or a step; or `run`, if it is one."""
    if is_mirror(run):
        yield from _from_mirror(run, which, count)
    elif (path := Path(run).expanduser()).joinpath(MANIFEST).exists() and count == 1:
        with _blaming(path):
            yield layout.read(path)
    else:
        yield from _from_folder(run, which, count)


def _from_folder(run: str, which: str, count: int) -> Iterator[Snapshot]:
    """All are opened before any is read, since a live job may prune them at any time."""
    folder = RunFolder.existing(run)
    store, stack = CheckpointDirectory(folder.path), contextlib.ExitStack()
    with stack:
        for tries_left in reversed(range(_TRIES)):
            chosen = _choose(run, steps := store.steps(), best := store.best(), which, count)
            held = {}
            try:
                for step in chosen:
                    held[step] = stack.enter_context(opened(store.path(step)))
                break
            except DamagedError:
                if not tries_left or (store.steps() == steps and not folder.is_live()):
                    with _blaming(store.path(step)):
                        raise
        _announce(chosen, best, which, folder.read(SUMMARY))
        for step, checkpoint in held.items():
            with _blaming(store.path(step)):
                yield layout.read_files(*checkpoint)


def _from_mirror(url: str, which: str, count: int) -> Iterator[Snapshot]:
    with reading_mirror(url) as (mirror, holdings):
        held = current(holdings.manifests, holdings.identity.forks)
        chosen = _choose(url, sorted(held), best := best_of(held), which, count)
        _announce(chosen, best, which, mirror.summary())
        cache_folder().mkdir(parents=True, exist_ok=True)  # /tmp is often too small
        for step in chosen:
            with tempfile.TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True) as to:
                files = mirror.fetch(held[step], Path(to))
                with _blaming(f"The checkpoint of step {step} in {url}"):
                    snapshot = layout.read_files(held[step], files)
            yield snapshot


def _choose(run: str, steps: list[int], best: int | None, which: str, count: int) -> list[int]:
    if not steps:
        raise UsageError(f"{run} has no checkpoint yet. Let it train longer.")
    step = int(which) if which.isdigit() else {"last": steps[-1], "best": best}.get(which)
    if step not in steps:
        named = "last, best" if best else "last"
        raise UsageError(f"{run} has no checkpoint '{which}'. Choose {named} or {some(steps)}.")
    chosen = [earlier for earlier in steps if earlier <= step][-count:]
    if len(chosen) < count:
        raise UsageError(
            f"{run} has only {len(chosen)} checkpoints up to step {step}, not {count}. "
            "Ask for fewer, or train with a higher checkpoint.keep_last."
        )
    return chosen


def _announce(chosen: list[int], best: int | None, which: str, summary: dict[str, Any]) -> None:
    step, scored_best = chosen[-1], (summary.get("best") or {}).get("step")
    note = f"; the best is step {best} (--checkpoint best)" if best and best != step else ""
    log.info(f"Using the checkpoint of step {some(chosen)}{note}.")
    if which == "best" and scored_best not in (None, best):
        log.warning(
            f"The run's best score was at step {scored_best}, which has no checkpoint here."
        )
    if step > (good := summary.get("last_good", step)):
        choice = (
            f"--checkpoint {good} chooses the last good one"
            if good
            else ("no earlier checkpoint is good")
        )
        log.warning(f"The run seems to have diverged before this checkpoint; {choice}.")


@contextlib.contextmanager
def _blaming(checkpoint: object) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise UsageError(f"{checkpoint} is damaged: {error}. Choose another checkpoint.") from error
