"""train.compile: the task's loss under torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hvdtrain.activity import phase

_MOST_EXACT_SHAPES = 64


def compiled(loss: Callable[[Any], Any], exact: bool) -> Callable[[Any], Any]:
    """The task itself stays as it is, so its parameters keep their names."""
    import torch._dynamo

    _tell_watchdog()
    if not exact:
        return torch.compile(loss)
    # Kernels for dynamic shapes depend on the shapes that this rank happened to see first.
    torch._dynamo.config.cache_size_limit = _MOST_EXACT_SHAPES  # type: ignore[attr-defined]
    for name in ("fail_on_recompile_limit_hit", "fail_on_cache_limit_hit"):  # torch 2.6's name
        if hasattr(torch._dynamo.config, name):
            setattr(torch._dynamo.config, name, True)
    return torch.compile(loss, dynamic=False)


@functools.cache
def _tell_watchdog() -> None:
    """Compiling is long, honest work, and may come at any step."""
    under_way: list[phase] = []

    def start(*_: Any) -> None:
        under_way.append(phase("compiling", long_running=True))
        under_way[-1].__enter__()

    def end(*_: Any) -> None:
        if under_way:
            under_way.pop().__exit__(None)

    torch._dynamo.on_compile_start(start)
    torch._dynamo.on_compile_end(end)
