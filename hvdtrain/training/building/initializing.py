"""`Task.initialize`: construct the parameters on the meta device, and set them module by module."""

import contextlib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from hvdtrain.checkpoint.shards import local
from hvdtrain.errors import UsageError
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Task
from hvdtrain.text import some


def has_initialize(kind: Any) -> bool:
    """A method of that name with other arguments, or that the task calls itself, is its own."""
    if (
        not (isinstance(kind, type) and issubclass(kind, Task))
        or kind.initialize is Task.initialize
    ):
        return False
    own = (v for base in kind.__mro__ for name, v in vars(base).items() if name != "initialize")
    functions = (inspect.unwrap(each) for each in own if inspect.isfunction(each))
    if any(_names_initialize(getattr(each, "__code__", None)) for each in functions):
        return False
    arguments = inspect.signature(kind.initialize).parameters if callable(kind.initialize) else ()
    return len(arguments) <= 2 and list(arguments)[-1:] == ["module"]


def _names_initialize(code: Any) -> bool:
    if not inspect.iscode(code):
        return False
    return "initialize" in code.co_names or any(map(_names_initialize, code.co_consts))


@contextlib.contextmanager
def parameters_on_meta(name: str) -> Iterator[None]:
    """Buffers and other tensors stay real, so a constructor may compute them."""

    def to_meta(module: Module, key: str, parameter: Parameter) -> None:
        is_loaded = any(
            f.f_code.co_name == "from_pretrained" for f, _ in traceback.walk_stack(None)
        )
        if type(parameter) is Parameter and not parameter.is_meta and not is_loaded:
            if parameter not in pretrained:
                empty = Parameter(
                    torch.empty_like(parameter, device="meta"), parameter.requires_grad
                )
                vars(empty).update(vars(parameter))
                torch.utils.swap_tensors(parameter, empty)
        elif is_loaded:
            pretrained.add(parameter)

    pretrained: set[Parameter] = set()
    handle = torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*copying from a non-meta parameter")
            yield
    except (UserWarning, RuntimeError, NotImplementedError) as error:
        if "meta" not in str(error).lower():
            raise
        raise UsageError(
            f"{name} has a method initialize, so it is constructed on the meta device, where "
            "parameters have no values. But its constructor uses or loads them "
            f"({str(error).splitlines()[0][:200]}). Move that to initialize, or load weights with "
            "train.init_from."
        ) from error
    finally:
        handle.remove()


class Initializer:
    """Each module has a seed of its own, so no value depends on what else a rank has built."""

    def __init__(self, task: Task, seed: int) -> None:
        self._task, self._seed = task, seed
        self._slots: dict[Tensor, list[tuple[Module, str]]] = {}
        for module in task.modules():
            for key, tensor in _own(module):
                if tensor.is_meta:
                    self._slots.setdefault(tensor, []).append((module, key))
        self._loaded = {parameter for parameter in task.parameters() if not parameter.is_meta}
        named = itertools.chain(task.named_parameters(), task.named_buffers())
        self._unset = {name for name, tensor in named if tensor.is_meta}
        # Each tensor that has taken the place of one on the meta device.
        self.replaced: dict[Any, Any] = {}

    def run(self, name: str, module: Module) -> None:
        """Give one module its values. Those of its children must have theirs."""
        parameters = set(module.parameters(recurse=False))
        for _, tensor in _own(module):
            if tensor.is_meta:
                self._make_real(tensor)
        if not (parameters and parameters <= self._loaded):
            reseed(derive(self._seed, f"initialize {name}"))
            before = dict(module.named_parameters(remove_duplicate=False))
            with torch.no_grad():
                self._task.initialize(module)
            now = module.named_parameters(name, remove_duplicate=False)
            if new := [n for n, p in now if before.get(n.removeprefix(f"{name}.")) is not p]:
                raise UsageError(
                    f"{type(self._task).__name__}.initialize replaces {some(new, 3)}. Make and tie "
                    "parameters in the constructor, and let initialize only write their values."
                )

    def require_all_set(self) -> None:
        task = self._task
        named = itertools.chain(task.named_parameters(), task.named_buffers())
        if unset := [n for n, each in named if n in self._unset and local(each).isnan().any()]:
            raise UsageError(
                f"{type(task).__name__}.initialize leaves {some(unset, 4)} without values. It must "
                "set every parameter; torch's layers have reset_parameters() for that."
            )

    def _make_real(self, meta: Tensor) -> None:
        real = torch.full_like(meta, torch.nan if meta.is_floating_point() else 0, device="cpu")
        if isinstance(meta, Parameter):
            real = Parameter(real, meta.requires_grad)
            adopt(real, meta)
        self.replaced[meta] = real
        for module, key in self._slots.pop(meta):
            setattr(module, key, real)


def adopt(new: Tensor, old: Tensor) -> None:
    """Carry a user's attributes and gradient hooks over to a parameter's replacement."""
    vars(new).update(vars(old))
    requires_grad = new.requires_grad
    for hook in (old._backward_hooks or {}).values():
        new.requires_grad_(True).register_hook(hook)
    new.requires_grad_(requires_grad)


def children_first(module: Module) -> Iterator[tuple[str, Module]]:
    """Yield each module once with its name, in the order of `Module.apply`."""
    seen: set[Module] = set()

    def walk(name: str, each: Module) -> Iterator[tuple[str, Module]]:
        seen.add(each)
        for key, child in each.named_children():
            if child not in seen:
                yield from walk(f"{name}.{key}".lstrip("."), child)
        yield name, each

    return walk("", module)


def _own(module: Module) -> list[tuple[str, Tensor]]:
    tensors: dict[str, Any] = {**module._parameters, **module._buffers}
    return [(key, tensor) for key, tensor in tensors.items() if tensor is not None]
