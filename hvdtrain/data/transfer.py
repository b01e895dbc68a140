"""Move a batch of any nesting to a device."""

import copy
import dataclasses
import hashlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hvdtrain.errors import UsageError
from hvdtrain.text import some


def map_tensors(function: Callable[[Any], Any], value: Any, skip: Collection[str] = ()) -> Any:
    """Return `value` with `function` applied to each tensor, keeping every container's type.

    `skip` names fields to leave as they are, with dots between the levels.
    """
    if isinstance(value, Tensor | PackedSequence):
        return function(value)
    if (fields := _fields(value)) is None:
        return function(value) if callable(getattr(value, "to", None)) else value
    items = {
        name: item
        if skip and str(name) in skip
        else map_tensors(function, item, skip and _below(name, skip))
        for name, item in fields
    }
    if isinstance(value, list | tuple):
        kind: Any = type(value)
        return kind(*items.values()) if hasattr(value, "_fields") else kind(items.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return items
    mapped = copy.copy(value)
    store = operator.setitem if isinstance(value, Mapping) else object.__setattr__
    for name, item in items.items():
        store(mapped, name, item)
    return mapped


def copied(batch: Any) -> Any:
    """Return a batch that may be changed in place, with no effect on this one's tensors."""
    return map_tensors(lambda x: x.clone() if torch.is_tensor(x) else copy.copy(x), batch)


def _fields(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's items, each with its key, attribute or position."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield all in a batch that is no container, each with its dotted name."""
    fields = None if isinstance(value, Tensor) else _fields(value)
    if fields is None:
        yield path, value
    for name, item in fields or ():
        yield from leaves(item, f"{path}.{name}".lstrip("."))


def content_digest(value: Any) -> bytes:
    """Hash a tensor, an array, a number or text. Of anything else, only the type counts."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
        content = repr(value.shape).encode() + value.tobytes()
    else:
        content = ascii(
            value if isinstance(value, int | float | str | bytes) else type(value)
        ).encode()
    return hashlib.blake2b(content, digest_size=16).digest()


def _below(name: Any, paths: Collection[str]) -> list[str]:
    return [path.removeprefix(f"{name}.") for path in paths if path.startswith(f"{name}.")]


def check_fields(batch: Any, paths: Collection[str], above: str = "") -> None:
    """Refuse a name in `batch.keep_on_host` that the batch lacks."""
    for path in paths:
        fields, (name, _, rest) = {str(k): v for k, v in _fields(batch) or ()}, path.partition(".")
        if path in fields:
            continue
        if name not in fields:
            known = some(above + each for each in fields) or "none that can be named"
            raise UsageError(
                f"batch.keep_on_host names {above}{path}, but the batch's fields are {known}. "
                "Name a key, attribute or position of what the dataset's collate returns."
            )
        check_fields(fields[name], [rest], f"{above}{name}.")


def to_device(batch: Any, device: torch.device, keep_on_host: Collection[str] = ()) -> Any:
    def move(item: Any) -> Any:
        is_torchs = isinstance(item, Tensor | PackedSequence)
        return item.to(device, non_blocking=True) if is_torchs else item.to(device)

    return batch if device.type == "cpu" else map_tensors(move, batch, keep_on_host)


def sent(values: Any, device: torch.device) -> Tensor:
    """Return them on `device`. From unpinned memory, a copy may wait for a GPU's earlier work."""
    tensor = torch.as_tensor(values, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def pinned(batch: Any) -> Any:
    def pin(item: Any) -> Any:
        if not torch.is_tensor(item):
            return item.pin_memory() if hasattr(item, "pin_memory") else item
        if item.layout != torch.strided or item.is_nested or not item.is_cpu:
            return item
        # pin_memory() keeps the strides, and cannot write to an expanded tensor's.
        return (item.contiguous() if 0 in item.stride() else item).pin_memory()

    return map_tensors(pin, batch)
