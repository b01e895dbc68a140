"""Check and build the objects that a config names by `_target_`."""

import contextlib
import difflib
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hydra.utils import get_object

from hvdtrain.config.reference import key_names
from hvdtrain.config.schema import Config, OptimConfig
from hvdtrain.errors import UsageError
from hvdtrain.text import suggestion

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")
# What the default groups set, and another `_target_` in their place inherits.
_OF_THE_DEMO = (("model.depth", 8), ("data.train.split", "train"), ("data.val.split", "val"))


def locate(name: Any, where: str) -> Callable[..., Any]:
    """Import a dotted name, looking in the working directory too."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    # Hydra logs the error that it raises, which every rank would then show.
    logger = logging.getLogger(get_object.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return get_object(str(name))
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise UsageError(
            f"{where}._target_={name} cannot be imported ({type(cause).__name__}: {cause}). "
            f"Check the name, and put the module in {os.getcwd()} or install it, on every host."
        ) from error
    finally:
        logger.disabled = was_disabled


def build(node: Any, where: str, offered: Mapping[str, Any] | None = None) -> Any:
    """Build a node, and those inside it.

    A constructor also gets each `offered` value that it names and the config leaves unset. Hydra's
    `instantiate` is not used, since it would resolve '${' in the values a second time.
    """
    if isinstance(node, list):
        return [build(item, f"{where}.{index}", offered) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    arguments = {name: value for name, value in node.items() if name not in _HYDRA_KEYS}
    target: Any = locate(node["_target_"], where) if "_target_" in node else None
    if node.get("_recursive_", getattr(target, "_recursive_", True)):
        arguments = {name: build(v, f"{where}.{name}", offered) for name, v in arguments.items()}
    if target is None:
        return arguments
    for name in parameters(target):
        if offered and name in offered and arguments.get(name) is None:
            arguments[name] = offered[name]
    call = functools.partial(target, *build(node.get("_args_", []), where, offered), **arguments)
    if node.get("_partial_"):
        return call
    given = {*arguments, *list(parameters(target))[: len(call.args)]}
    for name, parameter in parameters(target).items():
        if parameter.default is parameter.empty and name not in given and _is_named(parameter):
            raise UsageError(f"{node['_target_']} needs an argument: set {where}.{name}=...")
    return call()


def parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def accepts(target: Callable[..., Any], name: str) -> bool:
    known = parameters(target)
    return name in known or any(item.kind is item.VAR_KEYWORD for item in known.values())


def path_declaration(target: Callable[..., Any]) -> tuple[Any, Sequence[str]]:
    """Return the class that gives `target` its `path_arguments`, if any, and those names."""
    classes = getattr(target, "__mro__", [target])
    owner = next((c for c in classes if "path_arguments" in getattr(c, "__dict__", ())), None)
    if owner is None:
        return None, ()
    names = owner.path_arguments
    where = f"{owner.__module__}.{getattr(owner, '__qualname__', owner)}.path_arguments"
    if not (isinstance(names, tuple | list) and all(isinstance(name, str) for name in names)):
        raise UsageError(f'{where} is {names!r}, but must be a tuple of names, as in ("path",).')
    for name in names:
        argument = name.removesuffix("?").partition(".")[0]
        # The owner may be a mixin with no constructor, or a base whose subclass fixes the path.
        if not any(accepts(each, argument) for each in classes[: classes.index(owner) + 1]):
            hint = suggestion(argument, parameters(target)) or " Remove it."
            raise UsageError(f"{where} has {name!r}, which its constructor does not take.{hint}")
    return owner, names


def drop_inherited_arguments(optim: OptimConfig, overrides: list[str]) -> None:
    """When the command line names another optimizer, drop the files' arguments that it lacks."""
    given = {text.lstrip("+").partition("=")[0] for text in overrides}
    if "optim._target_" in given:
        with contextlib.suppress(UsageError):
            target = locate(optim._target_, "optim")
            for name in list(optim.arguments):
                if not accepts(target, name) and f"optim.{name}" not in given:
                    del optim.arguments[name]


def target_problems(config: Config, within: tuple[str, ...] = ("",)) -> list[str]:
    """Return what is wrong with the `_target_` nodes `within` these keys, without building any."""
    nodes = {"model": config.model, "data.train": config.data.get("train")}
    val = config.data.get("val")
    if isinstance(val, dict) and all(isinstance(node, dict | None) for node in val.values()):
        nodes |= {f"data.val.{name}".rstrip("."): node for name, node in config.val_nodes().items()}
    elif val is not None:
        nodes["data.val"] = val
    nodes["optim"] = {"_target_": config.optim._target_, **config.optim.arguments}
    if config.schedule._target_:
        nodes["schedule"] = {"_target_": config.schedule._target_, **config.schedule.arguments}
    for group, named in (("hooks", config.hooks), ("log.writers", config.log.writers)):
        nodes |= {f"{group}.{name}": node for name, node in named.items() if node is not None}
    problems = []
    for where, node in nodes.items():
        if not where.startswith(within):
            continue
        if isinstance(node, dict) and "_target_" in node:
            problems += node_problems(node, where)
        else:
            problems.append(f"{where} needs a _target_, the dotted name of its class.")
    return problems


def node_problems(node: dict[str, Any], where: str) -> list[str]:
    if node["_target_"] == "???":
        return []  # reported as a key with no value
    try:
        target = locate(node["_target_"], where)
    except UsageError as error:
        return [str(error)]
    known = [key.rpartition(".")[2] for key in key_names() if key.startswith(f"{where}.")]
    known += [name for name, item in parameters(target).items() if _is_named(item)]
    problems = []
    try:
        path_declaration(target)
    except UsageError as error:
        problems.append(str(error))
    for name, value in node.items():
        key = f"{where}.{name}"
        if name not in _HYDRA_KEYS and not accepts(target, name):
            near = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {where}.{near[0]}?" if near else f"Remove it with ~{key}."
            if key in key_names():
                hint = f"It applies only with {where}._target_=null. Set that, or add '~{key}'."
            if (key, value) in _OF_THE_DEMO:
                group = where.partition(".")[0]
                hint = (
                    f"If you did not set it, it comes from the default {group} config. Put yours "
                    f"in conf/{group}/NAME.yaml and choose it with {group}=NAME, or add '~{key}'."
                )
            problems.append(f"{key} is not an argument of {node['_target_']}. {hint}")
        elif isinstance(value, dict) and "_target_" in value and node.get("_recursive_", True):
            problems += node_problems(value, key)
    return problems


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
