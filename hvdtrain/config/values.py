"""Validate one key's value with pydantic, and say in our words what is wanted."""

import functools
import math
import operator
from dataclasses import Field
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

import pydantic

# By the type of pydantic's error.
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list, such as [a,b]",
    "dict_type": "a mapping",
    "literal_error": "one of {choices}",
    "greater_than_equal": "at least {ge}",
    "greater_than": "above {gt}",
    "less_than_equal": "at most {le}",
}


def validated(value: Any, key: Field[Any]) -> Any:
    """Return `value` as the key's type, or raise a ValueError that says what it must be."""
    kind: Any = key.type
    choices, limits = key.metadata["choices"], key.metadata["limits"]
    try:
        return _adapter(kind, choices, **limits).validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        wanted = _WANTED.get(first["type"], "").format(choices=", ".join(choices), **limits)
        raise ValueError(wanted or f"valid ({first['msg']})") from None


@functools.cache
def _adapter(kind: Any, choices: tuple[str, ...], **limits: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_constrained(kind, choices, limits))


def _constrained(kind: Any, choices: tuple[str, ...], limits: dict[str, Any]) -> Any:
    """Return `kind` with the key's choices and limits on the numbers and text inside it."""
    inner = [_constrained(each, choices, limits) for each in get_args(kind)]
    if get_origin(kind) is UnionType:
        return functools.reduce(operator.or_, inner)
    if get_origin(kind) is list:
        return list[inner[0]]  # type: ignore[valid-type]
    if get_origin(kind) is dict:
        return dict  # YAML's keys need not be text
    if kind is int:
        return Annotated[int, pydantic.Field(**limits), pydantic.BeforeValidator(_whole)]
    if kind is float:
        return Annotated[float, pydantic.Field(allow_inf_nan=False, **limits)]
    if kind is str:
        return Literal[choices] if choices else Annotated[str, pydantic.BeforeValidator(_text)]
    return kind


def _whole(value: Any) -> Any:
    """1e9 is read as a float."""
    return int(value) if type(value) is float and value.is_integer() else value


def _text(value: Any) -> Any:
    """A name such as run.dir=2024 is read as a number."""
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return str(value) if is_number else value
