"""Load weights in a time that grows with their number, and not with its square."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


def load_into(model: Module, weights: Mapping[str, Any], strict: bool = True) -> None:
    """Do what `load_state_dict` does. That searches all of a module's keys for each child."""
    own = model.state_dict()
    fits = (weights.keys() == own.keys() if strict else weights.keys() <= own.keys()) and all(
        torch.is_tensor(saved) and saved.shape == getattr(own[name], "shape", None)
        for name, saved in weights.items()
    )
    if not (fits and all(map(_loads_plainly, model.modules()))):
        model.load_state_dict(weights, strict=strict)
        return
    with torch.no_grad():
        for name, saved in weights.items():
            own[name].copy_(saved)


def move_buffers(model: Module, device: torch.device) -> None:
    """`model.to` would replace sharded parameters too."""
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for key, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[key] = moved.setdefault(buffer, buffer.to(device))


def _loads_plainly(module: Module) -> bool:
    """torch's own layers differ from that only for the files of its old versions."""
    methods = (getattr(module, name) for name in (*_METHODS, "set_extra_state"))
    is_torchs = all((getattr(m, "__module__", "") or "").startswith("torch.nn.") for m in methods)
    return is_torchs and not any(getattr(module, name, None) for name in _HOOKS)
