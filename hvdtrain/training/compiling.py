"""train.compile: a model's repeated blocks under torch.compile, or else its whole loss.

A compiled graph gives all its gradients at its end. With a graph for each block they arrive while
backward still runs, so that buckets can leave; and blocks that are alike are compiled once.
"""

import contextlib
import functools
import logging
import sys
import traceback
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Embedding, Module

from hvdtrain.activity import phase
from hvdtrain.config.schema import TrainConfig
from hvdtrain.text import some
from hvdtrain.training.parallel.sharded.blocks import repeated_blocks

log = logging.getLogger(__name__)

# For each block, or for the whole loss. The first is torch's own limit.
_MOST_GRAPHS, _MOST_EXACT_GRAPHS = 8, 64


class Compiler:
    """The task itself stays as it is, so its parameters keep their names.

    If `is_whole`, each loss is to go through `compiled`.
    """

    def __init__(self, task: Module, train: TrainConfig) -> None:
        self._exact, self.is_whole = train.exact, False
        self._calls: dict[Module, Callable[..., Any]] = {}
        if not train.compile:
            return
        blocks = [block for block in repeated_blocks(task) if any(True for _ in block.children())]
        if not _hold_most_weights(task, blocks):
            log.info(
                "Compiling: the whole loss, since most of the model is not in repeated blocks. The "
                "gradients' allreduce cannot overlap the backward pass."
            )
            self.is_whole, blocks = True, []
        else:
            kinds = Counter(type(block).__name__ for block in blocks)
            log.info(f"Compiling: {some([f'{n} x {kind}' for kind, n in kinds.items()], 5)}")
        _configure_dynamo(train.exact, len(blocks))
        by_kind: dict[object, Callable[..., Any]] = {}
        for block in (each for each in blocks if each._compiled_call_impl is None):
            kind = type(block), *(parameter.shape for parameter in block.parameters())
            if kind not in by_kind:
                by_kind[kind] = self.compiled(_caller(f"{type(block).__name__}_{len(by_kind)}"))
            self._calls[block] = functools.partial(_call, by_kind[kind], block)

    @contextlib.contextmanager
    def blocks_compiled(self) -> Iterator[None]:
        """Keep this open through backward, where activation checkpointing runs blocks again.

        It sets what `Module.compile` would, but evaluations and hooks get the plain blocks.
        """
        for block, call in self._calls.items():
            vars(block)["_compiled_call_impl"] = call
        try:
            yield
        finally:
            for block in self._calls:
                del vars(block)["_compiled_call_impl"]

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Kernels for dynamic shapes depend on the shapes that this rank happened to see first.
        return torch.compile(function, dynamic=False if self._exact else None)


def _hold_most_weights(task: Module, blocks: list[Module]) -> bool:
    # A look-up is little work, and the output layer of its shape is one product.
    tables = {each.weight.shape for each in task.modules() if isinstance(each, Embedding)}
    held = {parameter for block in blocks for parameter in block.parameters()}
    rest = (p for p in task.parameters() if p not in held and p.shape not in tables)
    return bool(blocks) and sum(p.numel() for p in held) >= sum(p.numel() for p in rest)


def _call(compiled: Callable[..., Any], block: Module, /, *arguments: Any, **options: Any) -> Any:
    is_plain = torch.compiler.is_compiling() or _is_disabled()
    return (_call_block if is_plain else compiled)(block, *arguments, **options)


def _is_disabled() -> bool:
    """Is a caller under torch.compiler.disable, as a gradient penalty is? torch does not tell."""
    code = _disabling_code()
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is code)
    wrapped = (getattr(frame.f_locals.get("fn"), "__module__", None) for frame in frames)
    # Activation checkpointing is under it too, but means only itself.
    return any(module != "torch.utils.checkpoint" for module in wrapped)


@functools.cache
def _disabling_code() -> types.CodeType:
    return torch.compiler.disable(_call_block).__code__


def _call_block(block: Module, /, *arguments: Any, **options: Any) -> Any:
    return block._call_impl(*arguments, **options)


def _caller(name: str) -> Callable[..., Any]:
    """Dynamo keeps graphs by their code. Shared, a ResNet's stages would pass for varying sizes."""
    return types.FunctionType(_call_block.__code__.replace(co_name=name), globals())


def _configure_dynamo(exact: bool, blocks: int) -> None:
    import torch._dynamo

    _tell_watchdog()
    config: Any = torch._dynamo.config
    # Blocks may need a graph each, as those that know their own number do.
    most = (_MOST_EXACT_GRAPHS if exact else _MOST_GRAPHS) * max(blocks, 1)
    config.cache_size_limit = max(config.cache_size_limit, most)
    config.accumulated_cache_size_limit = max(config.accumulated_cache_size_limit, most)
    for name in ("fail_on_recompile_limit_hit", "fail_on_cache_limit_hit"):  # torch 2.6's name
        if exact and hasattr(config, name):
            setattr(config, name, True)
    if not blocks:
        return
    # Or a block with a hook would take the graph of one without.
    config.skip_nnmodule_hook_guards = False
    # transformers sets a variable in a block that it checkpoints, which would then stay plain.
    if hasattr(config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Activation checkpointing must meet the forward pass's graph, and not a newer that fits too.
    if keep_order := getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None):
        keep_order(False)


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
