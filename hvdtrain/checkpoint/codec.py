"""Split nested state into JSON and named tensors, and join it again. Nothing is pickled."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdtrain.checkpoint.shards import Shard
from hvdtrain.errors import UsageError


def encode(value: Any, tensors: dict[str, Any], where: str = "state") -> Any:
    """Return JSON for `value`, adding its tensors, not copied, to `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        pairs = [(encode(k, tensors), encode(v, tensors, f"{where}.{k}")) for k, v in value.items()]
        return {"dict": pairs}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            items = [encode(item, tensors, f"{where}.{i}") for i, item in enumerate(value)]
            return {kind.__name__: items}
    name = f"{where}#{len(tensors)}"
    if isinstance(value, Tensor) and value.layout != torch.strided:
        raise UsageError(
            f"{where} is a sparse tensor, which a checkpoint cannot hold. Make it dense."
        )
    if isinstance(value, Tensor | Shard):
        tensors[name] = value.detach() if isinstance(value, Tensor) else value
        return {"tensor": name}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[name] = torch.from_numpy(value.copy())
        return {"array": name}
    if isinstance(value, bytes):
        tensors[name] = torch.from_numpy(np.frombuffer(value, np.uint8).copy())
        return {"bytes": name}
    raise UsageError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use tensors, "
        "arrays, bytes, numbers and text, in lists, tuples, sets and dicts."
    )


def flattened(value: Any, where: str) -> Iterator[str]:
    """Yield a sentence for each container in `value` that `decode` gives back as a plainer one."""
    if kind := next((k for k in (dict, list, tuple, set) if isinstance(value, k)), None):
        if type(value) not in (kind, OrderedDict, torch.Size):
            yield f"{where} is a {type(value).__name__}, but comes back as a plain {kind.__name__}"
        for key, item in value.items() if kind is dict else enumerate(value):
            yield from flattened(item, f"{where}.{key}")


def decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "float":
        return float(content)
    if kind == "dict":
        return {decode(key, tensors): decode(item, tensors) for key, item in content}
    if kind in ("list", "tuple", "set"):
        items = [decode(item, tensors) for item in content]
        return {"list": list, "tuple": tuple, "set": set}[kind](items)
    tensor = tensors[content]
    if kind == "tensor":
        return tensor
    return tensor.numpy().tobytes() if kind == "bytes" else tensor.numpy()


def items(encoded: Any) -> dict[str, Any]:
    """Return the entries of an encoded dict with text keys, each still encoded."""
    return dict(encoded["dict"])


def tensor_kinds(value: Any) -> dict[str, str]:
    """Return the tensors that `decode` needs for `value`, in order, and what each will become."""
    if isinstance(value, list | tuple):
        return {name: kind for item in value for name, kind in tensor_kinds(item).items()}
    if not isinstance(value, dict):
        return {}
    ((kind, content),) = value.items()
    return {content: kind} if kind in ("tensor", "array", "bytes") else tensor_kinds(content)
