"""The parameters that one phase trains."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch.nn import Module, Parameter

from hvdtrain.errors import UsageError
from hvdtrain.text import names_within, some, suggestion


@dataclass
class Selection:
    """`chosen` may hold frozen ones, which a hook may thaw. None stands for all."""

    task: Module
    name: str = ""
    chosen: set[Parameter] | None = None

    @classmethod
    def matching(cls, task: Module, name: str, patterns: list[str]) -> "Selection":
        named, chosen = dict(task.named_parameters(remove_duplicate=False)), set()
        for pattern in patterns:
            if not (names := names_within(named, pattern)):
                parts = dict.fromkeys(each.partition(".")[0] for each in named)
                hint = suggestion(pattern, [*parts, *named]) or f" It has {some(parts)}."
                raise UsageError(
                    f"phases.{name}.params names {pattern}, but {type(task).__name__} has no "
                    f"parameter of that name or below it.{hint}"
                )
            chosen |= {named[each] for each in names}
        return cls(task, name, chosen if patterns else None)

    def __contains__(self, parameter: Parameter) -> bool:
        return self.chosen is None or parameter in self.chosen

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return ((name, p) for name, p in self.task.named_parameters() if p in self)

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def others(self) -> list[Parameter]:
        return [parameter for parameter in self.task.parameters() if parameter not in self]

    def is_frozen(self) -> bool:
        return not any(p.requires_grad for p in self.chosen or self.task.parameters())

    def left_out(self) -> list[str]:
        """Return the other parameters that ask for a gradient."""
        return [n for n, p in self.task.named_parameters() if p.requires_grad and p not in self]


def trainable(task: Module) -> set[str]:
    return {name for name, parameter in task.named_parameters() if parameter.requires_grad}


def toggled(task: Module, method: str, before: set[str]) -> str | None:
    """Return an error if a loss has frozen or thawed any, which would choose the phases to run."""
    if not (names := sorted(before ^ trainable(task))):
        return None
    return (
        f"{type(task).__name__}.{method} freezes or unfreezes {some(names, 3)}. Remove those calls "
        "of requires_grad_: a phase's params say what it trains. To freeze a part for a time, use "
        "a hook."
    )


def in_no_phase(selections: list[Selection]) -> list[str]:
    """Return the parameters that ask for a gradient, and are in none of those."""
    first, *others = (selection.left_out() for selection in selections)
    nowhere = set(first).intersection(*others)
    return [name for name in first if name in nowhere]
