"""Tell a user's code from Lightning's, under either of its package names."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_fabric", "torch", "builtins")


def base_class(value: Any, name: str) -> Any:
    """Return Lightning's class of that name, if `value` is an instance of it."""
    return next((c for c in type(value).__mro__ if c.__name__ == name and not _is_users(c)), None)


def overrides(owner: Any, method: str) -> bool:
    classes = filter(_is_users, type(owner).__mro__)
    return method in vars(owner) or any(method in vars(kind) for kind in classes)


def positional(method: Any, *arguments: Any) -> tuple[Any, ...]:
    """Return as many of the arguments as it takes. `batch_idx` and the like are optional."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or code.co_flags & inspect.CO_VARARGS:
        return arguments
    return arguments[: code.co_argcount - inspect.ismethod(method)]


def reads_argument(method: Any, position: int) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or (position := position + inspect.ismethod(method)) >= code.co_argcount:
        return True
    name = code.co_varnames[position]
    loads = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    return name in code.co_cellvars or any(name in _as_tuple(names) for names in loads)


def attribute_reads(module: Any) -> Iterator[tuple[str, str, str]]:
    """Yield (method, a, b) for each `a.b` in the user's methods, where `a` is a plain name."""
    for kind in filter(_is_users, type(module).__mro__):
        for name, value in vars(kind).items():
            function = value.fget if isinstance(value, property) else value
            if not inspect.isfunction(function):
                continue
            for code in _with_inner(inspect.unwrap(function).__code__):
                for first, second in itertools.pairwise(dis.get_instructions(code)):
                    if second.opname in ("LOAD_ATTR", "LOAD_METHOD") and "LOAD" in first.opname:
                        yield name, str(_as_tuple(first.argval)[-1]), second.argval


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _as_tuple(names: Any) -> tuple[Any, ...]:
    """From Python 3.13, one instruction may load two variables."""
    return names if isinstance(names, tuple) and names else (names,)


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _LIBRARIES
