"""A task round a module that knows nothing of hvdtrain."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from hvdtrain import Task, UsageError
from hvdtrain.recipes.settings import require
from hvdtrain.text import names_within, some

_PREFIX = "module."


class Wrapper(Task):
    """Its weights go by the module's own names.

    `freeze` lists parts to leave as they are, and each of `groups` has `params`, a list of parts,
    beside optimizer settings. A part is a parameter's name, the start of one, or a glob.
    """

    def __init__(
        self, module: nn.Module, freeze: Sequence[str], groups: Sequence[Mapping[str, Any]]
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise UsageError(f"model.module is {module!r}. Give it the _target_ of an nn.Module.")
        is_list = isinstance(groups, Sequence) and all(isinstance(each, Mapping) for each in groups)
        require(is_list, "model.groups", groups, "a list such as [{params:[head],lr:0.01}]")
        self.module, self._groups = module, groups
        for parameter in self._matching(freeze, "model.freeze"):
            parameter.requires_grad_(False)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        return self.module(*arguments, **named)

    def parameter_groups(self) -> list[dict[str, Any]]:
        left, groups = dict.fromkeys(self.parameters()), []
        for group in self._groups:
            mine = [p for p in self._matching(group.get("params", []), "model.groups") if p in left]
            groups.append({**group, "params": mine})
            left = {parameter: None for parameter in left if parameter not in set(mine)}
        return [{"params": list(left)}, *groups]

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        state = super().state_dict(*arguments, **options)
        return {name.removeprefix(_PREFIX): value for name, value in state.items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any
    ) -> Any:
        own = super().state_dict()
        state = {(k if k in own else _PREFIX + k): value for k, value in state_dict.items()}
        return super().load_state_dict(state, *arguments, **options)

    def _matching(self, parts: Sequence[str], where: str) -> list[nn.Parameter]:
        named = dict(self.module.named_parameters(remove_duplicate=False))
        found: dict[nn.Parameter, None] = {}
        for part in [parts] if isinstance(parts, str) else map(str, parts):
            names = names_within(named, part)
            if not names:
                raise UsageError(
                    f"{where} names {part}, which matches no parameter. The parameters are "
                    f"{some(named)}."
                )
            found |= dict.fromkeys(named[name] for name in names)
        return list(found)
