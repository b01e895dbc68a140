"""Checks on the run folder's disk, before a run starts."""

import shutil

from hvdtrain.checkpoint.directory import CheckpointDirectory
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.config.schema import CheckpointConfig
from hvdtrain.errors import UsageError
from hvdtrain.text import byte_size


def most_kept(rules: CheckpointConfig, steps: int, scored: bool) -> int:
    """Return the checkpoints that retention keeps at most, and those on their way."""
    periodic = steps // rules.keep_every if rules.keep_every else 0
    uploading = bool(rules.mirror) + (rules.copies > 1)  # pruned, but still open
    return min(steps, rules.keep_last + rules.keep_best * scored + periodic + 1 + uploading)


def check_disk_space(
    folder: RunFolder, rules: CheckpointConfig, steps: int, size: int, scored: bool
) -> None:
    most = most_kept(rules, steps, scored)
    needed = size * max(1, most - len(CheckpointDirectory(folder.path).steps()))
    if (free := shutil.disk_usage(folder.path).free) < needed:
        raise UsageError(
            f"{folder} has {byte_size(free)} free, but needs {byte_size(needed)} more for up to "
            f"{most} checkpoints of {byte_size(size)}. Free some space, choose another run.dir, or "
            "keep fewer with checkpoint.keep_last, checkpoint.keep_best and checkpoint.keep_every."
        )
