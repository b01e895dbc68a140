"""Compose a config tree from YAML files and overrides.

Hydra picks and merges the files and parses the overrides. Values are applied here, because Hydra
stops at the first unknown key and all problems should be reported together.
"""

from typing import Any

from hydra.core.override_parser.types import Override

from hvdtrain.config.interpolation import resolve
from hvdtrain.config.overrides import split_overrides, value_of
from hvdtrain.config.schema import GLOBAL_BATCH_KEYS, NEAR_ZERO, SCHEDULER_KEYS, WARMUP_KEYS, Config
from hvdtrain.config.sources import Sources, read_files
from hvdtrain.config.trees import escape, repointed
from hvdtrain.text import suggestion

_ABSENT = object()


def compose(
    sources: Sources, overrides: list[str], problems: list[str], given: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return the resolved tree. Problems that still leave a tree are added to `problems`.

    `given` lies between the files and the overrides. A node there with a `_target_` stands alone.
    """
    choices, values = split_overrides(sources, overrides, problems)
    files = read_files(sources, choices, problems)
    if run := sources.run_folder():  # it may have moved since it wrote its config
        _merge(files, {"run": {"dir": escape(str(run))}})
    # A dotted _target_ goes first, or it would replace the keys beside it.
    ordered = sorted((given or {}).items(), key=lambda item: not item[0].endswith("._target_"))
    changes = [_nested(key, value) for key, value in ordered]
    make_way_for_schedule(files, {k: v for c in changes for k, v in _node(c, "schedule").items()})
    for value in changes:
        if "_target_" in _node(value, "data", "train"):
            files["data"] = {}
        _make_way_for_batch(files, [f"batch.{name}" for name in _node(value, "batch")])
        _merge(files, value, whole_targets=True)
    return _apply(files, values, problems)


def override(
    tree: dict[str, Any], sources: Sources, overrides: list[str], problems: list[str]
) -> dict[str, Any]:
    """Return a finished config's tree with overrides applied; a group replaces its whole node."""
    choices, values = split_overrides(sources, overrides, problems)
    files = read_files(sources, choices, problems) if choices else {}
    named = [choice.lstrip("+~").partition("=")[0] for choice in choices]
    tree = {**escape(tree), **{group: files[group] for group in named if group in files}}
    # The saved values no longer refer to data.root and its like, so those are changed by hand.
    for item in values:
        group, _, name = item.key_or_group.partition(".")
        old = tree[group].get(name) if group == "data" and "data" not in named else None
        if isinstance(old, str):
            tree["data"] = repointed(tree["data"], old, str(value_of(item)))
        variable = name.partition(".")[0]
        if group == "data" and variable not in ("train", "val"):
            _refer_to(tree["data"], variable)
    if "data" in named:
        tree["data"]["train"] = {**_node(tree, "data", "train"), "path": None}
    return _apply(tree, values, problems)


def _refer_to(data: dict[str, Any], variable: str) -> None:
    """Make the sets' copies of a node such as `data.module` follow it again."""
    for node in (_node(data, "train"), _node(data, "val")):
        if _node(data, variable) and node.get(variable) == data[variable]:
            node[variable] = f"${{data.{variable}}}"


def _apply(files: dict[str, Any], values: list[Override], problems: list[str]) -> dict[str, Any]:
    tree = Config().to_dict()
    make_way_for_schedule(tree, _node(files, "schedule"))
    _merge(tree, files)
    make_way_for_schedule(tree, _schedule_keys(values))
    _make_way_for_batch(tree, [item.key_or_group for item in values if item.value() is not None])
    for item in values:
        _set(tree, item, problems)
    return resolve(tree, problems)


def _make_way_for_batch(tree: dict[str, Any], coming: list[str]) -> None:
    """A global batch among the `coming` keys replaces the tree's, whichever way each is given."""
    if any(f"batch.{name}" in coming for name in GLOBAL_BATCH_KEYS):
        _merge(tree, {"batch": dict.fromkeys(GLOBAL_BATCH_KEYS)})


def make_way_for_schedule(tree: dict[str, Any], coming: dict[str, Any]) -> None:
    """Apply what the `coming` keys of `schedule` imply for those that they do not name."""
    schedule = _node(tree, "schedule")
    if coming.get("_target_", schedule.get("_target_")) != schedule.get("_target_"):
        # The keys of one kind of schedule mean nothing to another, or something else.
        kept = SCHEDULER_KEYS if coming["_target_"] else ("_target_",)
        tree["schedule"] = {name: schedule[name] for name in kept if name in schedule}
        return
    has_start = schedule.get("_target_") or schedule.get("warmup_from") is not None
    if any(coming.get(name) for name in WARMUP_KEYS) and not has_start:
        tree["schedule"] = {**schedule, "warmup_from": NEAR_ZERO}


def _schedule_keys(values: list[Override]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for item in values:
        if item.key_or_group.partition(".")[0] == "schedule":
            _set(tree, item, [])
    return _node(tree, "schedule")


def _nested(key: str, value: Any) -> dict[str, Any]:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _node(tree: Any, *path: str) -> dict[str, Any]:
    for name in path:
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def _merge(tree: dict[str, Any], changes: dict[str, Any], whole_targets: bool = False) -> None:
    for name, value in changes.items():
        whole = name == "hosts" or (whole_targets and "_target_" in _node(value))
        if isinstance(value, dict) and isinstance(tree.get(name), dict) and not whole:
            _merge(tree[name], value, whole_targets)
        else:
            tree[name] = value


def _set(tree: dict[str, Any], item: Override, problems: list[str]) -> None:
    *parents, name = item.key_or_group.split(".")
    data, adds = tree.get("data"), item.is_add() or item.is_force_add()
    if parents[:1] == ["data"] and isinstance(data, dict) and not adds:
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
            if node.get(part) in (None, "???"):
                node[part] = {}
            node = node[part]
    if isinstance(node, list) and name.isdigit() and int(name) < len(node):
        node[int(name)] = item.value()
    elif not isinstance(node, dict):
        problems.append(
            f"{item.key_or_group} cannot be set: {'.'.join(parents)} is a value, not a section "
            "with keys."
        )
    elif not item.is_delete():
        _merge(node, {name: value_of(item)})
    elif node.pop(name, _ABSENT) is _ABSENT:
        problems.append(f"~{item.key_or_group} removes a key that is not there. Leave it out.")
