"""A module's plain attributes: what a microbatch adds to them, and what a resume needs of them."""

import contextlib
import functools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import Dataset, Subset

from hvdtrain.files import is_users_module
from hvdtrain.recipes.lightning.inspection import base_class

# A longer list is a collection of outputs, and a larger dict a table. Neither is looked into.
_MOST_ITEMS, _MOST_KEYS, _MOST_DEPTH = 16, 1000, 3
_SCALARS = (bool, int, float, str, type(None))
Path = tuple[Any, ...]


class Growth:
    """Takes back what one microbatch appends to lists, so that all ranks can append it in order."""

    def __init__(self, module: Module, with_buffers: bool) -> None:
        self._lists: list[tuple[Path, list[Any], int, Any]] = []
        self._dicts: list[tuple[Path, Any, int, dict[Any, Any] | None]] = []
        self._versions: list[tuple[Path, Any, int]] = []
        self._inherited = _inherited(module) - ({"_buffers"} if with_buffers else set())
        self._note((), vars(module))

    def take(self) -> tuple[list[tuple[Path, list[Any]]], list[str]]:
        """Return the new items by path, and the attributes that have changed in another way."""
        added, changed = [], [path for path, value, n in self._versions if _version(value) != n]
        for path, items, length, last in self._lists:
            if len(items) < length or (length and items[length - 1] is not last):
                changed.append(path)
            elif len(items) > length:
                added.append((path, items[length:]))
                del items[length:]
        for path, live, length, before in self._dicts:
            if before is None:
                changed += [path] * (len(live) != length)
                continue
            for key, value in list(live.items()):
                if key not in before and type(value) is list:
                    added.append(((*path, key), live.pop(key)))
                elif not _is_same(value, before.get(key, live)):
                    changed.append((*path, key))
        names = (path[path[0] == "_buffers"] for path in changed if path[0] not in self._inherited)
        return added, list(dict.fromkeys(names))

    def _note(self, path: Path, value: Any) -> None:
        if isinstance(value, _SCALARS) or (len(path) == 1 and path[0] in self._inherited):
            return
        inner: Any = ()
        if isinstance(value, Tensor | set | deque | np.ndarray):
            self._versions.append((path, value, _version(value)))
        elif isinstance(value, list):
            self._lists.append((path, value, len(value), value[-1] if value else None))
            inner = enumerate(value) if len(value) <= _MOST_ITEMS else ()
        elif (entries := _entries(value)) is not None:
            before = dict(entries) if len(entries) <= _MOST_KEYS else None
            self._dicts.append((path, entries, len(entries), before))
            inner = (before or {}).items()
        for key, item in inner if len(path) < _MOST_DEPTH else ():
            self._note((*path, key), item)


def extend(module: Module, path: Path, items: list[Any]) -> None:
    place: Any = vars(module)
    for key in path[:-1]:
        place = place[key] if isinstance(place[key], list) else _entries(place[key])
    (place[path[-1]] if isinstance(place, list) else place.setdefault(path[-1], [])).extend(items)


class SavedAttributes:
    """Lightning saves none of these. Here a resumed run must equal an unbroken one."""

    def __init__(self, module: Module) -> None:
        self._module, self._at_start = module, _own(module)
        # The user's own objects, such as a schedule for a loss's weight.
        self._helpers = {k: v for k, v in self._at_start.items() if not isinstance(v, dict)}
        self._helpers["hparams"] = module.hparams
        self._of_helpers = self._helpers_scalars()
        self._outlines = {name: _outline(value) for name, value in self._at_start.items()}
        # What hooks have set in layers, such as a dropout rate.
        self._of_layers: set[tuple[str, str]] = set()

    @contextlib.contextmanager
    def watching_layers(self) -> Iterator[None]:
        before = self._layers_scalars()
        yield
        now = self._layers_scalars()
        self._of_layers |= {key for key in now if not _is_same(now[key], before.get(key, now))}

    def state_dict(self) -> tuple[dict[tuple[str, str], Any], list[str]]:
        """Return what has changed, by layer and name, and the lists that no checkpoint can hold."""
        scalars = self._layers_scalars() if self._of_layers else {}
        state, lost = {key: scalars[key] for key in sorted(self._of_layers & set(scalars))}, []
        for key, value in self._helpers_scalars().items():
            if not _is_same(value, self._of_helpers.get(key, value)):
                state[key] = value
        for name, value in _own(self._module).items():
            if name in self._outlines and _outline(value) == self._outlines[name]:
                continue
            try:
                state["", name] = _plain(value)
            except TypeError:
                lost += [name] * isinstance(value, list)
        return state, lost

    def load_state_dict(self, state: dict[tuple[str, str], Any]) -> None:
        for (layer, name), value in state.items():
            owner = operator.attrgetter(layer)(self._module) if layer else self._module
            if isinstance(live := vars(owner).get(name), defaultdict) and isinstance(value, dict):
                value = defaultdict(live.default_factory, value)
            setattr(owner, name, value)
            self._of_layers |= {(layer, name)} if layer else set()

    def _helpers_scalars(self) -> dict[tuple[str, str], Any]:
        return {
            (helper, name): value
            for helper, each in self._helpers.items()
            for name, value in (_entries(each) or {}).items()
            if type(value) in (*_SCALARS, np.float64)
        }

    def _layers_scalars(self) -> dict[tuple[str, str], Any]:
        return {
            (layer, name): value
            for layer, module in self._module.named_modules()
            for name, value in vars(module).items()
            if layer and isinstance(value, _SCALARS) and name[0] != "_" and name != "training"
        }


@contextlib.contextmanager
def watching_data(owners: list[Any]) -> Iterator[list[str]]:
    """The list gets what the block has set in the datasets that these hold."""
    held = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    datasets, changed = [each for each in held if isinstance(each, Dataset)], list[str]()
    for each in datasets:
        datasets += [each.dataset] if isinstance(each, Subset) else []
    before = [dict(vars(each)) for each in datasets]
    yield changed
    for each, values in zip(datasets, before, strict=True):
        names = (k for k, v in dict(vars(each)).items() if not _is_same(v, values.get(k, values)))
        changed += [f"{type(each).__name__}.{name}" for name in names]


def _own(module: Module) -> dict[str, Any]:
    inherited = _inherited(module)
    return {name: value for name, value in vars(module).items() if name not in inherited}


def _inherited(module: Module) -> frozenset[str]:
    return _attributes_of(base_class(module, "LightningModule"))


@functools.cache
def _attributes_of(base: Any) -> frozenset[str]:
    return frozenset([*vars(base()), "_hparams", "_hparams_name", "_hparams_initial"])


def _entries(value: Any) -> dict[Any, Any] | None:
    """Return a dict, or the attributes of a user's helper, such as a running average."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Module | Dataset) or not is_users_module(type(value).__module__):
        return None
    return getattr(value, "__dict__", None)


def _version(value: Any) -> int:
    """Return a number that a change in place is likely to alter."""
    if isinstance(value, Tensor):
        return 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return hash(value.tobytes()) if value.size <= _MOST_KEYS**2 // 100 else 0
    return len(value) + (id(value[-1]) if isinstance(value, deque) and value else 0)


def _is_same(value: Any, other: Any) -> bool:
    return value is other or (isinstance(value, _SCALARS) and repr(value) == repr(other))


def _outline(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    if isinstance(value, Tensor | np.ndarray):
        return id(value), _version(value)
    return value if isinstance(value, _SCALARS) else id(value)


def _plain(value: Any) -> Any:
    """Return it as a checkpoint holds it, or raise TypeError."""
    if type(value) in (dict, defaultdict, OrderedDict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is Tensor and value.layout == torch.strided:
        return value.detach()
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if is_array or type(value) in _SCALARS:
        return value
    raise TypeError(type(value))
