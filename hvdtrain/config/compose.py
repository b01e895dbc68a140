"""Compose a config tree from YAML files and overrides.

Hydra picks and merges the files and parses the overrides. Values are applied here, because Hydra
stops at the first unknown key and all problems should be reported together.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from hvdtrain.config.checks import refuse
from hvdtrain.config.schema import GLOBAL_BATCH_KEYS, SYNC_METHODS, Config
from hvdtrain.config.trees import escape, repointed
from hvdtrain.errors import UsageError
from hvdtrain.text import suggestion

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_SHIPPED_GROUPS = ("model", "data", "optim", "sync", "cluster", "experiment")
_ABSENT = object()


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
                raise UsageError(f"The config folder {folder} does not exist. Copy it there.")
        # The user's files win, but a config.yaml among them is the root only when asked for.
        if not (self.path or self.name) and any((f / "config.yaml").exists() for f in folders):
            return [SHIPPED, *folders]
        return [*folders, SHIPPED]

    def groups(self) -> dict[str, list[str]]:
        """Return each config group's options."""
        found: dict[str, set[str]] = {}
        for folder in self.folders():
            for file in folder.glob("[!.]*/[!.]*.yaml"):
                found.setdefault(file.parent.name, set()).add(file.stem)
        return {group: sorted(options) for group, options in sorted(found.items())}


def expand_sweep(overrides: list[str]) -> list[list[str]]:
    """Return the overrides of each job of a --multirun."""
    problems: list[str] = []
    parsed = _parse(overrides, problems, sweeps=True)
    refuse(problems)
    return BasicSweeper.split_arguments(parsed, None)[0]


def compose(
    sources: Sources, overrides: list[str], problems: list[str], given: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return the resolved tree. Problems that still leave a tree are added to `problems`.

    `given` lies between the files and the overrides. A node there with a `_target_` stands alone.
    """
    choices, values = _split(sources, overrides, problems)
    files = _read(sources, choices, problems)
    for key, value in (given or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        if "_target_" in _node(value, "data", "train"):
            files["data"] = {}
        if any(name in _node(value, "batch") for name in GLOBAL_BATCH_KEYS):
            _merge(files, {"batch": dict.fromkeys(GLOBAL_BATCH_KEYS)})
        _merge(files, value, whole_targets=True)
    return _apply(files, values, problems)


def _node(tree: Any, *path: str) -> dict[str, Any]:
    for name in path:
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def override(
    tree: dict[str, Any], sources: Sources, overrides: list[str], problems: list[str]
) -> dict[str, Any]:
    """Return a finished config's tree with overrides applied; a group replaces its whole node."""
    choices, values = _split(sources, overrides, problems)
    files = _read(sources, choices, problems) if choices else {}
    named = [choice.lstrip("+~").partition("=")[0] for choice in choices]
    tree = {**escape(tree), **{group: files[group] for group in named if group in files}}
    # The saved values no longer refer to data.root and its like, so those are changed by hand.
    for item in values:
        group, _, name = item.key_or_group.partition(".")
        old = tree[group].get(name) if group == "data" and "data" not in named else None
        if isinstance(old, str):
            tree["data"] = repointed(tree["data"], old, str(item.value()))
    if "data" in named:
        tree["data"]["train"] = {**_node(tree, "data", "train"), "path": None}
    return _apply(tree, values, problems)


def _split(
    sources: Sources, overrides: list[str], problems: list[str]
) -> tuple[list[str], list[Override]]:
    """Return the overrides that choose files, and those that set values."""
    groups = sources.groups()
    choices, values = [], []
    for override in _parse(overrides, problems):
        group, option = override.key_or_group, override.value()
        if group == "sync" and str(option) in SYNC_METHODS and (sources.path or sources.name):
            values += _parse([f"sync.method={option}"], problems)  # a run's config has no groups
        elif group not in groups or isinstance(option, dict):
            values.append(override)
        elif option is None:
            if group != "experiment":
                choices.append(f"~{group}")
        elif str(option) in groups[group]:
            line = f"{group}={option}" if group in _SHIPPED_GROUPS else str(override.input_line)
            # An experiment sets keys from the root, with or without a `@package` header.
            at_root = group == "experiment" and not (sources.path or sources.name)
            choices.append(f"experiment@_global_={option}" if at_root else line)
        else:
            problems.append(
                f"{group}={option} names no config file.{suggestion(str(option), groups[group])} "
                f"There are {', '.join(groups[group])}; --config-dir DIR adds your own."
            )
    return choices, values


def _read(sources: Sources, choices: list[str], problems: list[str]) -> dict[str, Any]:
    try:
        return _load(sources, choices)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError, OSError) as error:
        reason = str(error).split("Config search path:")[0].strip()
        refuse([*problems, f"The config files cannot be read: {reason}"])
        raise


def _parse(overrides: list[str], problems: list[str], sweeps: bool = False) -> list[Override]:
    parser, parsed = OverridesParser.create(), []
    for text in overrides:
        name, _, value = text.partition("=")
        quoted = f"\"{name}='{value}'\""
        try:
            (item,) = parser.parse_overrides([text])
        except HydraException:
            remedy = f"Quote the value: {quoted}." if value else "Write KEY=VALUE."
            problems.append(f"The override {text} cannot be read. {remedy}")
            continue
        if item.is_sweep_override() and not sweeps:
            problems.append(
                f"{text} has several values. Add --multirun to try each, or write "
                f"{name}=[{value}] for a list, or {quoted} for text."
            )
        else:
            parsed.append(item)
    return parsed


def _load(sources: Sources, choices: list[str]) -> dict[str, Any]:
    setbase("1.3")
    setup_globals()  # ${now:...}
    Plugins.instance()  # registers the file:// and pkg:// sources
    path = ConfigSearchPathImpl()
    path.append("hydra", "pkg://hydra.conf")
    for folder in sources.folders():
        path.append("main", f"file://{folder}")
    path.append("schema", "structured://")
    root = ConfigLoaderImpl(path).load_configuration(sources.name or "config", choices, RunMode.RUN)
    tree = cast(dict[str, Any], OmegaConf.to_container(root.copy(), resolve=False))
    del tree["hydra"]
    return tree


def _apply(files: dict[str, Any], values: list[Override], problems: list[str]) -> dict[str, Any]:
    tree = Config().to_dict()
    _merge(tree, files)
    # A step size on the command line replaces the files', whichever way each is given.
    step_keys = {f"batch.{name}" for name in GLOBAL_BATCH_KEYS}
    if any(item.key_or_group in step_keys and item.value() is not None for item in values):
        _merge(tree, {"batch": dict.fromkeys(GLOBAL_BATCH_KEYS)})
    for item in values:
        _set(tree, item, problems)
    try:
        root = OmegaConf.create(tree)
    except OmegaConfBaseException as error:
        refuse([*problems, _interpolation_problem(error)])
    unset: list[str] = []
    resolved = _resolve(root, "", unset)
    # A variable such as data.root needs no value once nothing refers to it.
    if unset and all(re.match(r"data\.(?!train |val )\w+ has no value", line) for line in unset):
        resolved["data"].update({line.split()[0][5:]: None for line in unset})
        unset = []
    # A key that only refers to an unset one is no second problem.
    problems.extend([line for line in unset if "has no value" in line] or unset)
    return cast(dict[str, Any], resolved)


def _merge(tree: dict[str, Any], changes: dict[str, Any], whole_targets: bool = False) -> None:
    for name, value in changes.items():
        whole = name == "hosts" or (whole_targets and "_target_" in _node(value))
        if isinstance(value, dict) and isinstance(tree.get(name), dict) and not whole:
            _merge(tree[name], value, whole_targets)
        else:
            tree[name] = value


def _set(tree: dict[str, Any], item: Override, problems: list[str]) -> None:
    *parents, name = item.key_or_group.split(".")
    data = tree.get("data")
    if parents[:1] == ["data"] and isinstance(data, dict) and not item.input_line.startswith("+"):  # type: ignore[union-attr]
        # Keys directly under `data` are the file's own variables; a new one would go unread.
        first, known = [*parents, name][1], [*data, "val"]
        if first not in known:
            hint = suggestion(first, known) or f" It has {', '.join(data)}."
            problems.append(f"data.{first} is not a key of this data config.{hint}")
            return
    sets = _node(tree, "data", "val")
    if item.key_or_group == "data.val.path" and sets and "_target_" not in sets:
        # One path stands in for all the named sets.
        tree["data"]["val"] = next(filter(None, sets.values()), {})
    node: Any = tree
    for part in parents:
        if isinstance(node, list) and part.isdigit() and int(part) < len(node):
            node = node[int(part)]
        elif isinstance(node, dict):
            if node.get(part) is None:
                node[part] = {}
            node = node[part]
    if isinstance(node, list) and name.isdigit() and int(name) < len(node):
        node[int(name)] = item.value()
    elif not isinstance(node, dict):
        problems.append(f"{item.key_or_group} cannot be set: {'.'.join(parents)} has no keys.")
    elif not item.is_delete():
        _merge(node, {name: item.value()})
    elif node.pop(name, _ABSENT) is _ABSENT:
        problems.append(f"~{item.key_or_group} removes a key that is not there. Leave it out.")


def _resolve(node: Any, where: str, problems: list[str]) -> Any:
    if not OmegaConf.is_config(node):
        return node
    resolved = {}
    for name in list(node) if isinstance(node, DictConfig) else range(len(node)):
        key = f"{where}{name!s}"
        try:
            resolved[name] = _resolve(node[name], f"{key}.", problems)
        except MissingMandatoryValue:
            resolved[name] = "???"
            problems.append(f"{key} has no value. Give it one: {key}=...")
        except OmegaConfBaseException as error:
            resolved[name] = "???"
            problems.append(_interpolation_problem(error))
    return resolved if isinstance(node, DictConfig) else list(resolved.values())


def _interpolation_problem(error: OmegaConfBaseException) -> str:
    reason = str(error).splitlines()[0]
    return f"{error.full_key} cannot be resolved: {reason}. For a plain '${{', write '\\${{'."
