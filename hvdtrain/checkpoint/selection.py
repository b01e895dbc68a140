"""Find the checkpoint that a user means."""

import logging
from pathlib import Path

from hvdtrain.checkpoint import format as layout
from hvdtrain.checkpoint.format import DamagedError, Snapshot
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.checkpoint.store import Store
from hvdtrain.errors import UsageError
from hvdtrain.text import some

log = logging.getLogger(__name__)


def choose(run: str, which: str = "last", count: int = 1) -> list[Path]:
    """Return `count` checkpoints up to the last, the best or a step; or `run`, if it is one."""
    if (Path(run).expanduser() / layout.MANIFEST).exists() and count == 1:
        return [Path(run).expanduser()]
    store = Store(RunFolder.existing(run).path)
    if not (steps := store.steps()):
        raise UsageError(f"{run} has no checkpoint yet. Let it train longer.")
    best = store.best()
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
    note = f"; the best is step {best} (--checkpoint best)" if best and best != step else ""
    log.info(f"Using the checkpoint of step {some(chosen)}{note}.")
    return [store.path(each) for each in chosen]


def read_checked(folder: Path) -> Snapshot:
    try:
        return layout.read(folder)
    except DamagedError as error:
        raise UsageError(f"{folder} is damaged: {error}. Choose another checkpoint.") from error
