"""Notice a task that talks to other ranks, or would if torch.distributed were running."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.nn import Module

from hvdtrain.errors import NO_COLLECTIVES
from hvdtrain.text import some
from hvdtrain.training.rehearsal.stage import RefusedError

_WATCHED = ("torch.distributed.distributed_c10d", "torch.distributed.nn.functional", "horovod.")
# These ask for reasons of their own, such as who may log, and compute the same either way.
_HARMLESS = {"torch", "horovod", "hvdtrain", "transformers", "torchmetrics", "accelerate", "peft"}
# Horovod does run, so a task may ask it who should print.
_HARMLESS_QUESTIONS = ("is_initialized", "rank", "local_rank")
_HOROVOD_COLLECTIVES = ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "join")


@contextlib.contextmanager
def watching_collectives(findings: list[str], refuse: bool) -> Iterator[None]:
    """With `refuse`, one of Horovod's collectives is stopped before it can hang."""
    calls: dict[str, str] = {}

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event != "call" or not _module(frame).startswith(_WATCHED):
            return
        # Past the decorators through which torch's collectives are called.
        caller, name = frame.f_back, frame.f_code.co_name
        while caller and _module(caller) == "torch.distributed.c10d_logger":
            caller = caller.f_back
        if not caller or _module(caller).partition(".")[0] in _HARMLESS or name[0] in "<_":
            return
        place = f"{os.path.relpath(caller.f_code.co_filename)}, line {caller.f_lineno}"
        is_horovod = _module(frame).startswith("horovod")
        if is_horovod and name in _HARMLESS_QUESTIONS:
            return
        calls.setdefault(place, f"hvd.{name}" if is_horovod else f"torch.distributed.{name}")
        if refuse and is_horovod and any(word in name for word in _HOROVOD_COLLECTIVES):
            raise RefusedError(
                f"The task calls hvd.{name} ({place}). Its gradient would depend on the number of "
                f"ranks, and a rank with no work would leave the others waiting. {NO_COLLECTIVES}"
            )

    # A profile function sees every call, however the name was imported.
    is_free = sys.getprofile() is None
    if is_free:
        sys.setprofile(on_event)
    try:
        yield
    finally:
        if is_free:
            sys.setprofile(None)
        if calls:
            listed = some((f"{name} ({place})" for place, name in calls.items()), 3)
            findings.append(
                f"The task calls {listed}. torch.distributed never runs here, and ranks need not "
                "be at the same microbatch, so no result may depend on the rank or on other ranks. "
                f"{NO_COLLECTIVES}"
            )


def synchronized_layers(task: Module) -> Iterator[str]:
    if names := [n for n, layer in task.named_modules() if "SyncBatchNorm" in type(layer).__name__]:
        yield (
            f"{some(names, 3)}: SyncBatchNorm sees one microbatch here, as plain BatchNorm does. "
            "Use BatchNorm with a larger batch.size, or GroupNorm."
        )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
