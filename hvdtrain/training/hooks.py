"""Build the config's hooks, call them, and carry their state."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hvdtrain.activity import phase
from hvdtrain.adapter import Adapter
from hvdtrain.checkpoint.shards import is_dtensor
from hvdtrain.config.targets import build
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.hook import Hook, Run
from hvdtrain.media import encoded
from hvdtrain.modes import in_eval_mode, is_frozen
from hvdtrain.monitor.recorder import Recorder
from hvdtrain.seeding import derive, reseed
from hvdtrain.text import some, suggestion
from hvdtrain.training.progress import Progress

log = logging.getLogger(__name__)

_EVENTS = [name for name in vars(Hook) if name.startswith("on_")]
# No key of a config has a space.
_MODELS_OWN = "of the model"


class Hooks:
    def __init__(
        self,
        nodes: dict[str, Any],
        run: Run,
        progress: Progress,
        seed: int,
        world: World,
        device: torch.device,
        recorder: Recorder,
        check: Callable[[str], None],
        as_if_whole: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """`check` gets a name for each call once it is over, and may refuse what it has done."""
        self._check, self._as_if_whole = check, as_if_whole
        self._run, self._progress, self._recorder = run, progress, recorder
        self._seed, self._world, self._device = seed, world, device
        reseed(derive(seed, "hooks"), device)
        self.by_name = {_MODELS_OWN: run.task.hook()} if isinstance(run.task, Adapter) else {}
        self.by_name |= {
            name: _checked(build(node, f"hooks.{name}"), name)
            for name, node in nodes.items()
            if node is not None
        }

    def listeners(self, event: str) -> list[tuple[str, Hook]]:
        return [
            (name, hook)
            for name, hook in self.by_name.items()
            if getattr(type(hook), event) is not getattr(Hook, event)
        ]

    def call(self, event: str, *arguments: Any) -> bool:
        """Returns whether any hook has logged text or an image, on this rank."""
        if not (listeners := self.listeners(event)):
            return False
        run, progress, stopper = self._run, self._progress, None
        run.step, run.epoch = progress.step, progress.epoch
        for name, hook in listeners:
            with phase(f"the hook {name}.{event}", long_running=event != "on_step"):
                reseed(derive(self._seed, f"hook {name} {event}", progress.step), self._device)
                run.stopped = False
                evaluating = in_eval_mode(run.task)
                with self._as_if_whole():
                    getattr(hook, event)(run, *arguments)
                if event != "on_end":
                    who = "The model" if name == _MODELS_OWN else f"hooks.{name}.{event}"
                    self._check(who)
                    _warn_of_modes(who, run.task, evaluating)
            stopper = stopper or (name if run.stopped else None)
        # A hook may decide on rank 0 alone, where it can see the folder.
        for name in filter(None, self._world.allgather(stopper)):
            progress.stopped_by = f"the hook {name}"
        logged, run._media = run._media, []
        if logged and self._world.rank == 0:
            with phase("logging"):
                self._recorder.media(progress.step, [encoded(media) for media in logged])
        return bool(logged)

    def state_dict(self) -> dict[str, Any]:
        with self._as_if_whole():
            states = {name: hook.state_dict() for name, hook in self.by_name.items()}
            # Detaching gathers a sharded parameter.
            has_shards = any(map(is_dtensor, tree_leaves(states)))
            return tree_map_only(is_dtensor, torch.detach, states) if has_shards else states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, hook in self.by_name.items():
            if name in state:
                hook.load_state_dict(state[name])


def _warn_of_modes(who: str, task: torch.nn.Module, evaluating: list[str]) -> None:
    """`evaluating` names the layers that were in eval mode before the hook's call."""
    if "" in evaluating:  # the task itself was
        return
    if not task.training:
        log.warning(
            f"{who} has left the task in eval mode, so it trains with no dropout and fixed "
            "BatchNorm statistics. Put each layer back in the mode that it had."
        )
    layers = dict(task.named_modules()) if evaluating else {}
    woken = [n for n in evaluating if n in layers and layers[n].training and is_frozen(layers[n])]
    if outer := [n for n in woken if n.rpartition(".")[0] not in woken]:
        log.warning(
            f"{who} has put the frozen {some(outer, 3)} in training mode, as run.task.train() does "
            "with every layer, so its dropout is on and its BatchNorm moves. Unless that is meant, "
            "call .eval() on it again."
        )


def _checked(hook: Any, name: str) -> Hook:
    kind = type(hook).__name__
    if not isinstance(hook, Hook):
        raise UsageError(f"hooks.{name} ({kind}) is not a hvdtrain.Hook. Make it a subclass.")
    for method in dir(type(hook)):
        if method.startswith("on_") and method not in _EVENTS:
            hint = suggestion(method, _EVENTS) or f" The events are {', '.join(_EVENTS)}."
            raise UsageError(f"{kind}.{method} would never be called.{hint}")
    return hook
