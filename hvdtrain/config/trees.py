"""Small operations on a resolved config tree."""

import re
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf


def escape(tree: Any) -> Any:
    """Guard each '${', so that reading the tree again gives the same text."""
    return _map_text(tree, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def to_yaml(tree: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(escape(tree)))


def from_yaml(text: str) -> Any:
    return OmegaConf.to_container(OmegaConf.create(text), resolve=True)


def repointed(tree: Any, old: str, new: str, below: bool = True) -> Any:
    """Replace the path `old` with `new`, and with `below` also where it starts a longer path."""

    def replaced(text: str) -> str:
        matches = text == old or (below and text.startswith(f"{old}/"))
        return new + text[len(old) :] if matches else text

    return _map_text(tree, replaced)


def _map_text(node: Any, function: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {name: _map_text(item, function) for name, item in node.items()}
    if isinstance(node, list):
        return [_map_text(item, function) for item in node]
    return function(node) if isinstance(node, str) else node
