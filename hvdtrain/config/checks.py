"""Turn a plain tree into a typed `Config`, collecting every problem on the way."""

import math
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from hvdtrain.config.reference import key_names
from hvdtrain.config.schema import (
    SCHEDULER_KEYS,
    Config,
    OptimConfig,
    ScheduleConfig,
    Section,
    flatten,
)
from hvdtrain.errors import UsageError
from hvdtrain.text import plural, suggestion

UNKNOWN_KEY = " is not a config key."


def refuse(problems: list[str]) -> None:
    """Raise one error for all the problems, if there are any."""
    problems = list(dict.fromkeys(problems))
    if len(problems) == 1:
        raise UsageError(problems[0])
    if problems:
        lines = "".join(f"\n  - {problem}" for problem in problems)
        raise UsageError(f"The config has {plural(len(problems), 'problem')}:{lines}")


def to_config(tree: dict[str, Any]) -> Config:
    problems: list[str] = []
    config = parse(tree, problems)
    refuse(problems)
    return config


def parse(tree: dict[str, Any], problems: list[str]) -> Config:
    """Return the config, with the default in place of each value that has a problem."""
    config = Config()
    fill(config, tree, "", problems)
    problems.extend(_conflicts(config))
    return config


def fill(section: Section, tree: dict[str, Any], prefix: str, problems: list[str]) -> None:
    # Imported late: pydantic takes 0.1 s, which commands that read no config need not pay.
    from hvdtrain.config.values import validated

    declared = {item.name: item for item in fields(section)}
    arguments = section.arguments if isinstance(section, OptimConfig) else None
    if isinstance(section, ScheduleConfig) and tree.get("_target_"):
        declared, arguments = {name: declared[name] for name in SCHEDULER_KEYS}, section.arguments
    for name, value in tree.items():
        where = f"{prefix}{name}"
        if name not in declared:
            if arguments is None:
                problems.extend(_unknown(key) for key in flatten({where: value}))
            elif _has_nan(value):
                problems.append(f"{where} is {value!r}, but must be a number.")
            else:
                arguments[name] = value
        elif not isinstance(inner := getattr(section, name), Section):
            try:
                setattr(section, name, validated(value, declared[name]))
            except ValueError as wanted:
                problems.append(f"{where} is {value!r}, but must be {wanted}.")
        elif isinstance(value, dict):
            fill(inner, value, f"{where}.", problems)
        else:
            known = ", ".join(item.name for item in fields(inner))
            problems.append(f"{where} is {value!r}, but is a section. Set its keys: {known}.")


def _has_nan(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_nan, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and math.isnan(value)


def _unknown(key: str) -> str:
    known = [*key_names(), "experiment"]
    same_end = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    hint = suggestion(key, same_end) or suggestion(key, known)
    if same_end and "." not in key:
        hint = f" Did you mean {' or '.join(same_end)}?"
    return f"{key}{UNKNOWN_KEY}{hint or ' --help lists the keys.'}"


def _conflicts(section: Section) -> Iterator[str]:
    for inner in vars(section).values():
        if isinstance(inner, Section):
            yield from _conflicts(inner)
    yield from section.conflicts()
