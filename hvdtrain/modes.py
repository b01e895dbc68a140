"""Put a model's layers in training or evaluation mode, each as it was."""

import contextlib
from collections.abc import Collection, Iterator

from torch.nn import Module


def in_eval_mode(model: Module) -> list[str]:
    return [name for name, module in model.named_modules() if not module.training]


def is_frozen(layer: Module) -> bool:
    flags = [parameter.requires_grad for parameter in layer.parameters()]
    return bool(flags) and not any(flags)


def set_modes(model: Module, evaluating: Collection[str]) -> None:
    """Put the named layers in evaluation mode, and all others in training mode."""
    wanted = {module: name not in evaluating for name, module in model.named_modules()}
    # Through train(), which a layer may override. It reaches the children, so parents go first.
    for _, module in model.named_modules(remove_duplicate=False):
        if module.training != wanted[module]:
            module.train(wanted[module])
            module.training = wanted[module]


def start_training(model: Module) -> None:
    """Put a new model in training mode, except the layers that are meant to stay in eval mode.

    Pretrained models arrive in eval mode too. So those layers are the ones that are all frozen, and
    single ones, such as a BatchNorm, whose parent is in training mode.
    """
    arrived, kept = set(in_eval_mode(model)), set()
    modules = dict(model.named_modules())
    for name in arrived - {""}:
        is_single = not any(True for _ in modules[name].children())
        if is_frozen(modules[name]) or (is_single and name.rpartition(".")[0] not in arrived):
            kept |= {inner for inner, _ in modules[name].named_modules(prefix=name)} & arrived
    set_modes(model.train(), kept.union(in_eval_mode(model)))


@contextlib.contextmanager
def eval_mode(model: Module) -> Iterator[None]:
    before = set(in_eval_mode(model))
    model.eval()
    yield
    set_modes(model, before)
