"""What each job ran with, kept in jobs/job-N/. Threads do the work, and no failure ends a job."""

import contextlib
import json
import logging
import os
import re
import shutil
import sys
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import run_folder as names
from hvdtrain.config.schema import Config, flatten
from hvdtrain.files import is_users_module, replace_file, to_json
from hvdtrain.monitor import git

log = logging.getLogger(__name__)

GIT, PATCH, PACKAGES = "git.json", "changes.patch", "packages.txt"
_UNFINISHED = "git had not answered when the job ended"


class Code:
    """The repository and the packages. It looks at once, since the user may soon edit the code."""

    def __init__(self, folders: tuple[str, ...], with_patch: bool) -> None:
        self._git: dict[str, Any] = {"commit": None, "problem": _UNFINISHED}
        self._files: dict[str, str | bytes] = {}
        self._looking = _started(self._look, list(folders), with_patch)

    def files(self, seconds: float | None) -> dict[str, str | bytes]:
        """Return what is known within that time."""
        self._looking.join(seconds)
        return {**self._files, GIT: to_json(self._git, indent=2)}

    def _look(self, folders: list[str], with_patch: bool) -> None:
        with contextlib.suppress(OSError):
            self._files[PACKAGES] = _packages()
        facts: dict[str, Any] = {"commit": None}
        try:
            facts = git.describe(folders)
            self._git = {**facts, "problem": _UNFINISHED}
            patch, more = git.changes(facts["root"], facts["commit"])
            self._files |= {PATCH: patch} if patch and with_patch else {}
            self._git = facts | more
        except Exception as error:
            self._git = {**facts, "problem": str(error)}


class JobRecord:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._writing: threading.Thread | None = None

    def write(self, folder: Path, job: int, files: dict[str, str]) -> None:
        """`files` are those that the run folder holds for its latest job alone."""
        self._writing = _started(self._write, folder / names.JOBS / _name(job), files)

    def wait(self, seconds: float) -> None:
        if self._writing:
            self._writing.join(seconds)

    def _write(self, folder: Path, files: dict[str, str]) -> None:
        written: dict[str, str | bytes] = {}
        try:
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir(exist_ok=True)
            # First what is known soon, in case git is slow and the job is short.
            for seconds in (1, None):
                now = {**files, **self._code.files(seconds)}
                for name, content in now.items() - written.items():
                    replace_file(folder / name, content)
                written = now
        except OSError as error:
            log.warning(f"{folder} cannot be written ({error}). Training goes on.")


def keep_unrecorded_job(folder: Path, job: int) -> None:
    """An older hvdtrain has no records of jobs. Keep what `job` is about to overwrite."""
    if (folder / names.ENVIRONMENT).exists() and not (folder / names.JOBS).exists():
        with contextlib.suppress(OSError):
            (record := folder / names.JOBS / _name(job - 1)).mkdir(parents=True)
            for name in (names.CONFIG, names.ENVIRONMENT):
                shutil.copyfile(folder / name, record / name)


def _name(job: int) -> str:
    return f"job-{job:04d}"


def _started(function: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="job record", daemon=True)
    thread.start()
    return thread


def code_folders(config: Config) -> tuple[str, ...]:
    """Return the folders of the user's own `_target_`s, the model's first, and the working one."""
    leaves = flatten({"model": config.model} | config.to_dict())
    modules = [str(v).rpartition(".")[0] for k, v in leaves.items() if k.endswith("._target_")]
    files = [getattr(sys.modules[m], "__file__", None) for m in modules if _is_users(m)]
    folders = [os.path.dirname(os.path.realpath(file)) for file in files if file]
    return tuple(dict.fromkeys([*folders, os.getcwd()]))


def _is_users(module: str) -> bool:
    return module in sys.modules and is_users_module(module)


def _packages() -> str:
    """List them as pip freeze does. `Distribution.name` would parse each one's whole README."""
    lines: dict[str, str] = {}
    for package in metadata.distributions():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
            head = dict(re.findall(r"^(Name|Version): *(\S+)", text.partition("\n\n")[0], re.M))
            line = f"{head['Name']}=={head['Version']}"
            with contextlib.suppress(ValueError, KeyError, TypeError):
                line += _origin(json.loads(package.read_text("direct_url.json") or "{}"))
            # The first on the path is the one that is imported.
            lines.setdefault(re.sub(r"[-_.]+", "-", head["Name"]).lower(), line)
    return "".join(f"{lines[name]}\n" for name in sorted(lines))


def _origin(direct: dict[str, Any]) -> str:
    url = git.without_credentials(direct["url"])
    commit = f"@{direct['vcs_info']['commit_id']}" if "vcs_info" in direct else ""
    how = "editable, in" if direct.get("dir_info", {}).get("editable") else "from"
    return f"  # {how} {url}{commit}"
