"""Undo what a few trial passes do to a task, apart from its trained weights."""

import contextlib
import functools
import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from hvdtrain.distributed.advice import gpu_fault
from hvdtrain.files import is_users_module

# Anything larger is taken for a table or a cache, which a copy might not leave room for.
_MOST_BYTES, _SMALL_BYTES, _MOST_ITEMS, _MOST_DEPTH = 2**28, 2**20, 100_000, 6


@contextlib.contextmanager
def untouched(task: Module) -> Iterator[None]:
    """Put the task back as it was after a block, even one that fails."""
    snapshot = _Snapshot(task)
    # Compiling a layer for these few odd batches could take minutes.
    compiler = "torch._dynamo" in sys.modules
    eager = torch.compiler.set_stance("force_eager") if compiler else contextlib.nullcontext()
    try:
        with eager, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        if not gpu_fault():
            snapshot.restore()


class _Snapshot:
    """Objects are put back in place, since others may refer to them."""

    def __init__(self, task: Module) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._seen, self._room = set(map(id, task.modules())), _MOST_BYTES
        self._items_left = _MOST_ITEMS
        for buffer in task.buffers():
            self._seen.add(id(buffer))
            if buffer.layout == torch.strided and buffer.nbytes < _MOST_BYTES:
                self._undo.append(functools.partial(_write, buffer, buffer.detach().clone()))
        # A frozen parameter that is shaped like a trained one may be a teacher's.
        shapes = {p.shape for p in task.parameters() if p.requires_grad}
        frozen = [p for p in task.parameters() if not p.requires_grad]
        for module in task.modules():
            self._keep(vars(module), _MOST_DEPTH)
        for parameter in sorted(frozen, key=lambda p: p.nbytes):
            if parameter.shape in shapes or parameter.nbytes < _SMALL_BYTES:
                self._keep_tensor(parameter)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, value: Any, depth: int) -> None:
        if isinstance(value, int | float | str | Parameter | None) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        inner: Any = ()
        if isinstance(value, Tensor):
            self._keep_tensor(value)
        elif isinstance(value, dict | list | deque | set):
            self._undo.append(functools.partial(_refill, value, _contents(value)))
            inner = value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            inner = value
        elif undo := _rewinder(value):
            self._undo.append(undo)
        elif isinstance(value, Module | Optimizer | SimpleNamespace) or _is_users(value):
            inner = [getattr(value, "__dict__", None)]
        # A task may refer to a whole dataset, which is not worth a walk.
        if depth == _MOST_DEPTH or (depth and len(inner) <= self._items_left):
            self._items_left -= len(inner) * (depth < _MOST_DEPTH)
            for item in inner:
                self._keep(item, depth - 1)

    def _keep_tensor(self, tensor: Tensor) -> None:
        is_plain = type(tensor) in (Tensor, Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.grad_fn or tensor.is_meta or tensor.is_inference():
            return
        if 0 not in tensor.stride() and tensor.nbytes < self._room:
            self._room -= tensor.nbytes
            original = tensor.detach().to("cpu", copy=True)
            self._undo.append(functools.partial(_write_if_changed, tensor, original))


def _rewinder(value: Any) -> Callable[[], Any] | None:
    """Return what puts back a random generator or a small array."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes < _SMALL_BYTES:
        return functools.partial(np.copyto, value, value.copy())
    return None


def _is_users(value: Any) -> bool:
    """A library's objects, such as a logger or a client, must stay in step with the outside."""
    return is_users_module(type(value).__module__)


def _write(tensor: Tensor, original: Tensor) -> None:
    tensor.detach().copy_(original)


def _write_if_changed(tensor: Tensor, original: Tensor) -> None:
    """It may be mapped from a file, and not writable."""
    if tensor.shape == original.shape and not tensor.detach().cpu().equal(original):
        _write(tensor, original)


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, content: Any) -> None:
    def identities(each: Any) -> list[int]:
        return list(map(id, [*each, *each.values()] if isinstance(each, dict) else each))

    if identities(container) != identities(content):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(content)
