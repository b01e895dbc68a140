"""Build the config's hooks, call them, and carry their state."""

from pathlib import Path
from typing import Any

import torch

from hvdtrain.activity import activity
from hvdtrain.config.schema import Config
from hvdtrain.config.targets import build
from hvdtrain.data.transfer import map_tensors
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.hook import Hook, Run
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Task
from hvdtrain.text import suggestion
from hvdtrain.training.progress import Progress

_EVENTS = [name for name in vars(Hook) if name.startswith("on_")]


class Hooks:
    def __init__(
        self, config: Config, world: World, task: Task, device: torch.device, folder: Path | None
    ) -> None:
        self._seed, self._world, self._device = config.seed, world, device
        self._run = Run(task, config.to_dict(), folder)
        reseed(derive(config.seed, "hooks"), device)
        self._hooks = {
            name: _checked(build(node, f"hooks.{name}"), name)
            for name, node in config.hooks.items()
            if node is not None
        }

    def call(self, event: str, progress: Progress, *arguments: Any) -> None:
        listeners = [
            (name, hook)
            for name, hook in self._hooks.items()
            if getattr(type(hook), event) is not getattr(Hook, event)
        ]
        if not listeners:
            return
        run, stopper = self._run, None
        run.step, run.epoch = progress.step, progress.position.epoch
        before = activity.phase, activity.long_running
        for name, hook in listeners:
            activity.enter(f"the hook {name}.{event}", long_running=event != "on_step")
            reseed(derive(self._seed, f"hook {name} {event}", progress.step), self._device)
            run.stopped = False
            getattr(hook, event)(run, *arguments)
            stopper = stopper or (name if run.stopped else None)
        activity.enter(*before)
        # A hook may decide on rank 0 alone, where it can see the folder.
        for name in filter(None, self._world.gather(stopper)):
            progress.stopped_by = f"the hook {name}"

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self._hooks.items()}

    def load_state_dict(self, state: dict[str, Any], on_host: list[bool]) -> None:
        """A tensor that was on a GPU, by `host_flags`, comes back on this rank's device."""
        flags = iter(on_host)
        state = map_tensors(lambda t: t if next(flags, True) else t.to(self._device), state)
        for name in self._hooks.keys() & state.keys():
            self._hooks[name].load_state_dict(state[name])


def host_flags(state: dict[str, Any]) -> list[bool]:
    """Return for each tensor whether it is in host memory."""
    flags: list[bool] = []
    map_tensors(lambda item: flags.append(getattr(item, "is_cpu", True)), state)
    return flags


def _checked(hook: Any, name: str) -> Hook:
    kind = type(hook).__name__
    if not isinstance(hook, Hook):
        raise UsageError(f"hooks.{name} ({kind}) is not a hvdtrain.Hook. Make it a subclass.")
    for method in dir(type(hook)):
        if method.startswith("on_") and method not in _EVENTS:
            hint = suggestion(method, _EVENTS) or f" The events are {', '.join(_EVENTS)}."
            raise UsageError(f"{kind}.{method} would never be called.{hint}")
    return hook
