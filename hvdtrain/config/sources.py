"""Find a config's YAML files, and have Hydra merge the chosen ones."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, cast

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hvdtrain.config.checks import refuse
from hvdtrain.errors import UsageError

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@dataclass
class Sources:
    """Where the YAML files are: Hydra's --config-dir, --config-path and --config-name."""

    dirs: list[str] = field(default_factory=list)
    path: str | None = None
    name: str | None = None

    def folders(self) -> list[Path]:
        """Return the folders to search, in order."""
        named = [self.path, *self.dirs] if self.path else self.dirs
        folders = [Path(name).expanduser().resolve() for name in named]
        for folder in folders:
            if not folder.is_dir():
                raise UsageError(
                    f"The config folder {folder} does not exist. Check --config-dir and "
                    "--config-path, and that every host has the folder."
                )
        # The user's files win, but a config.yaml among them is the root only when asked for.
        if not (self.path or self.name) and any((f / "config.yaml").exists() for f in folders):
            return [SHIPPED, *folders]
        return [*folders, SHIPPED]

    def run_folder(self) -> Path | None:
        """Return the run whose own config this is, if it is one's."""
        folder = Path(os.path.abspath(os.path.expanduser(self.path or "")))
        if self.path and self.name in (None, "config", "config.yaml"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if {"format", "id"} <= set(json.loads((folder / "run.json").read_bytes())):
                    return folder
        return None

    def groups(self) -> dict[str, list[str]]:
        """Return each config group's options."""
        found: dict[str, set[str]] = {}
        for folder in self.folders():
            for file in folder.glob("[!.]*/[!.]*.yaml"):
                found.setdefault(file.parent.name, set()).add(file.stem)
        return {group: sorted(options) for group, options in sorted(found.items())}


def read_files(sources: Sources, choices: list[str], problems: list[str]) -> dict[str, Any]:
    """Return the merged files, unresolved. If that fails, refuse with the `problems` so far."""
    try:
        with _own_hydra(sources.folders()):
            root = hydra.compose(sources.name or "config", choices)
        return cast(dict[str, Any], OmegaConf.to_container(root, resolve=False))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError, OSError) as error:
        reason = str(error).split("Config search path:")[0].strip()
        refuse([*problems, f"The config files cannot be read: {reason}"])
        raise


class _SearchPath(SearchPathPlugin):
    """Hydra cannot unregister a plugin, so this one does nothing while it has no folders."""

    folders: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folders:
            # Other plugins' folders go, so that what a host has installed changes no config.
            entries = search_path.get_path()
            entries[:] = [entry for entry in entries if entry.provider == "hydra"]
            for folder in self.folders:
                search_path.append("main", f"file://{folder}")


@contextlib.contextmanager
def _own_hydra(folders: list[Path]) -> Iterator[None]:
    """Hydra's state is global, and the caller may be a Hydra app: set theirs aside meanwhile."""
    state, version, job = GlobalHydra.instance(), VersionBase.instance(), JobRuntime()
    theirs = state.hydra, version.version_base, job.get("name")
    Plugins.instance().register(_SearchPath)
    try:
        state.clear()
        _SearchPath.folders = folders
        hydra.initialize_config_dir(str(SHIPPED), version_base="1.3")
        yield
    finally:
        _SearchPath.folders = []
        state.hydra, version.version_base, name = theirs
        job.set("name", name)
