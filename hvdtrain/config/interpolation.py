"""Resolve a tree's ${...} references, and find the keys that still lack a value."""

from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from hvdtrain.config.checks import refuse


@dataclass
class _Unresolved:
    path: tuple[Any, ...]
    error: OmegaConfBaseException

    @property
    def is_unset(self) -> bool:
        """Is the key itself `???`, as opposed to a reference that fails?"""
        return isinstance(self.error, MissingMandatoryValue)

    @property
    def is_data_variable(self) -> bool:
        return self.path[:-1] == ("data",) and self.path[-1] not in ("train", "val")

    def problem(self) -> str:
        if self.is_unset:
            key = ".".join(map(str, self.path))
            return f"{key} has no value. Give it one: {key}=..."
        where, reason = self.error.full_key, str(self.error).splitlines()[0]
        return f"{where} cannot be resolved: {reason}. For a plain '${{', write '\\${{'."


def resolve(tree: dict[str, Any], problems: list[str]) -> dict[str, Any]:
    """Return the resolved tree, with `???` for each key that is added to `problems`."""
    try:
        root = OmegaConf.create(tree)
    except OmegaConfBaseException as error:
        refuse([*problems, _Unresolved((), error).problem()])
        raise
    failed: list[_Unresolved] = []
    resolved = _resolve(root, (), failed)
    unset = [each for each in failed if each.is_unset]
    if all(each.is_unset and each.is_data_variable for each in failed):
        # A variable such as data.root needs no value once nothing refers to it.
        for each in unset:
            resolved["data"][each.path[-1]] = None
    else:
        # A key that only refers to an unset one is no second problem.
        problems.extend(each.problem() for each in unset or failed)
    return resolved


def _resolve(node: Any, path: tuple[Any, ...], failed: list[_Unresolved]) -> Any:
    if not OmegaConf.is_config(node):
        return node
    resolved = {}
    for name in list(node) if isinstance(node, DictConfig) else range(len(node)):
        try:
            resolved[name] = _resolve(node[name], (*path, name), failed)
        except OmegaConfBaseException as error:
            resolved[name] = MISSING
            failed.append(_Unresolved((*path, name), error))
    return resolved if isinstance(node, DictConfig) else list(resolved.values())
