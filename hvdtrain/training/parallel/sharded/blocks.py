"""Choose the units: the layers whose weights are gathered together, one unit at a time."""

import fnmatch
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import ParametrizationList

from hvdtrain.errors import UsageError
from hvdtrain.text import some

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_units(task: Module, named: Sequence[str]) -> dict[Module, str]:
    """Return the units with their names. What none of them has belongs to the task's own unit."""
    names = {module: name for name, module in task.named_modules() if name}
    uses = Counter(parameter for _, parameter in task.named_parameters(remove_duplicate=False))
    paths = Counter(module for _, module in task.named_modules(remove_duplicate=False))

    def is_closed(module: Module) -> bool:
        """A parameter that is tied to one elsewhere must be gathered for both."""
        own = Counter(p for _, p in module.named_parameters(remove_duplicate=False))
        return bool(own) and all(count * paths[module] == uses[p] for p, count in own.items())

    if not named:
        return {unit: names[unit] for unit in repeated_blocks(task) if is_closed(unit)}
    units: dict[Module, str] = {}
    for pattern in named:
        found = [m for m, name in names.items() if _matches(m, name, pattern) and _is_called(m)]
        if not found:
            kinds = Counter(type(m).__name__ for m in names if _size(m) and _is_called(m))
            raise UsageError(
                f"train.shard_units names {pattern}, but no layer with a forward method has that "
                f"class or name. The classes are {some(kinds, 12)}; a name is like "
                f"{next(iter(names.values()), 'blocks')}.*"
            )
        if tied := [names[module] for module in found if _size(module) and not is_closed(module)]:
            raise UsageError(
                f"train.shard_units names {some(tied, 3)}, which shares weights with a layer "
                "outside it. Leave it out, or name a layer that has both."
            )
        units |= {module: names[module] for module in found if _size(module)}
    return units


def shardable(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Return those that FSDP2 can take as one unit. Every rank holds the others whole."""
    plain = [p for p in parameters if type(p) is Parameter and p.is_floating_point()]
    sizes: Counter[object] = Counter()
    for parameter in (fitting := [p for p in plain if p.dim() and p.numel()]):
        sizes[parameter.dtype] += parameter.nbytes
    return [parameter for parameter in fitting if parameter.dtype == sizes.most_common(1)[0][0]]


def repeated_blocks(task: Module) -> list[Module]:
    """Return the outermost members of lists whose class repeats, and transformers' own blocks."""
    declared = {n for m in task.modules() for n in getattr(m, "_no_split_modules", None) or ()}
    listed = {child for m in task.modules() if isinstance(m, _LISTS) for child in m.children()}
    listed = {each for each in listed if not isinstance(each, ParametrizationList)}
    kinds, total = Counter(map(type, listed)), _size(task)

    def within(module: Module) -> Iterator[Module]:
        for child in module.children():
            is_block = child in listed and (
                kinds[type(child)] > 1 or type(child).__name__ in declared
            )
            if not (
                is_block and _is_called(child) and any(p.dim() > 1 for p in child.parameters())
            ):
                yield from within(child)
            # A stage that is much of the model is divided into its own blocks.
            elif 3 * _size(child) > total and _repeats(inner := list(within(child))):
                yield from inner
            else:
                yield child

    return list(dict.fromkeys(within(task)))


def _repeats(blocks: list[Module]) -> bool:
    return sum(any(True for _ in block.children()) for block in blocks) > 1


def _matches(module: Module, name: str, pattern: str) -> bool:
    # Stars stay within one level, and a wrapper's own part of the name may be left out.
    names = [
        each
        for each in (name, name.removeprefix("module."))
        if each.count(".") == pattern.count(".")
    ]
    return type(module).__name__ == pattern or bool(fnmatch.filter(names, pattern))


def _is_called(module: Module) -> bool:
    return type(module).forward is not Module.forward


def _size(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
