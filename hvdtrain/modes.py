"""Put a model's layers in training or evaluation mode, each as it was."""

import contextlib
from collections.abc import Collection, Iterator

from torch.nn import Module


def in_eval_mode(model: Module) -> list[str]:
    return [name for name, module in model.named_modules() if not module.training]


def set_modes(model: Module, evaluating: Collection[str]) -> None:
    """Put the named layers in evaluation mode, and all others in training mode."""
    wanted = {module: name not in evaluating for name, module in model.named_modules()}
    # Through train(), which a layer may override. It reaches the children, so parents go first.
    for _, module in model.named_modules(remove_duplicate=False):
        if module.training != wanted[module]:
            module.train(wanted[module])
            module.training = wanted[module]


@contextlib.contextmanager
def eval_mode(model: Module) -> Iterator[None]:
    before = set(in_eval_mode(model))
    model.eval()
    yield
    set_modes(model, before)
