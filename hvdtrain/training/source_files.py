"""Notice that the user's code has changed between a checkpoint and its resume."""

import contextlib
import hashlib
import logging
import os
import sys
from pathlib import Path

from hvdtrain.config.schema import Config, flatten
from hvdtrain.text import some

log = logging.getLogger(__name__)


def source_digests(config: Config) -> dict[str, str]:
    """Hash the imported modules that are the user's: beside a `_target_`, or in the working folder.

    Libraries are left out, except for the very module that a `_target_` names.
    """
    targets = [str(v) for k, v in flatten(config.to_dict()).items() if k.endswith("._target_")]
    named = {t.rpartition(".")[0] for t in targets if not t.startswith(("torch.", "hvdtrain."))}
    files = _module_files()
    roots = [os.getcwd(), *(os.path.dirname(files[name]) for name in named & files.keys())]
    inside = _as_prefixes(*roots)
    outside = _as_prefixes(sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))
    digests = {}
    for name, file in files.items():
        is_library = file.startswith(outside) or "-packages/" in file
        if name in named or (file.startswith(inside) and not is_library):
            with contextlib.suppress(OSError):
                digests[name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
    return digests


def warn_of_changed_sources(before: dict[str, str], now: dict[str, str]) -> None:
    files = _module_files()
    if changed := {files[name] for name in now if before.get(name, now[name]) != now[name]}:
        log.warning(
            f"{some(sorted(changed), 4)} changed since the checkpoint, so the rest of the run uses "
            "different code from its start. If that is not meant, restore the code, or start a new "
            "run in another run.dir."
        )


def _as_prefixes(*folders: str) -> tuple[str, ...]:
    return tuple(os.path.join(folder, "") for folder in folders)


def _module_files() -> dict[str, str]:
    # Not by getattr, which would make a lazy module load.
    found = {n: getattr(m, "__dict__", {}).get("__file__") for n, m in list(sys.modules.items())}
    return {n: file for n, file in found.items() if isinstance(file, str) and file.endswith(".py")}
