"""Check a constructor's settings one at a time, so that an error names the one that is wrong."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from hvdtrain import UsageError


class SettingError(UsageError, ValueError):
    """Its text starts with the key, so that a caller can put the key's section before it."""


def require(is_right: object, key: str, value: Any, wanted: str) -> None:
    if not is_right:
        raise SettingError(f"{key} is {value!r}, but must be {wanted}.")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_count(key: str, value: Any, least: int = 1) -> None:
    is_right = is_number(value) and isinstance(value, Integral) and int(value) >= least
    require(is_right, key, value, f"a whole number, at least {least}")


def check_number(key: str, value: Any, least: float | None = None) -> None:
    wanted = "a number" if least is None else f"a number, at least {least}"
    require(is_number(value) and (least is None or value >= least), key, value, wanted)


def check_positive(key: str, value: Any) -> None:
    require(is_number(value) and value > 0, key, value, "a number above 0")


def check_limit(key: str, value: Any) -> None:
    """`inf` sets no limit."""
    if value != math.inf:
        check_positive(key, value)


def check_fraction(key: str, value: Any) -> None:
    require(is_number(value) and 0 <= value <= 1, key, value, "a number from 0 to 1")


def check_choice(key: str, value: Any, choices: Collection[Any]) -> None:
    *others, last = map(str, choices)
    require(value in list(choices), key, value, f"{', '.join(others)} or {last}")


def check_switch(key: str, value: Any) -> None:
    """On the command line, `no` and `off` are text, which Python would take for true."""
    require(value in (True, False, None, "yes", "on"), key, value, "true or false")


def check_section(key: str, value: Any, example: str) -> None:
    wanted = f"a section with keys, as in {key}.{example}"
    require(isinstance(value, Mapping | None), key, value, wanted)
