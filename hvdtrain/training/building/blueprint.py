"""A task that is constructed, but whose weights need not be in memory yet."""

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, Parameter

from hvdtrain.config.schema import Config
from hvdtrain.config.targets import build, locate
from hvdtrain.modes import start_training
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Task
from hvdtrain.training.building.checks import check_task
from hvdtrain.training.building.initializing import (
    Initializer,
    children_first,
    has_initialize,
    parameters_on_meta,
)
from hvdtrain.training.building.pretrained import Pretrained
from hvdtrain.training.optim.groups import Group, parameter_groups
from hvdtrain.training.precision import guard_recurrent_layers


@dataclass
class Blueprint:
    task: Task
    pretrained: Pretrained
    initializer: Initializer | None

    @classmethod
    def of(
        cls, config: Config, metadata: dict[str, Any], device: torch.device, lazy: bool
    ) -> "Blueprint":
        """With `lazy`, pretrained weights stay in their files."""
        # On a GPU transformers would fetch kernels from the hub and run them, unasked.
        os.environ.setdefault("USE_HUB_KERNELS", "NO")
        name, pretrained = config.model["_target_"], Pretrained()
        on_meta = has_initialize(locate(name, "model"))
        reseed(derive(config.seed, "model"), device)
        with contextlib.ExitStack() as stack:
            if lazy:
                # A mode does not reach the threads that transformers would load in.
                os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
                stack.enter_context(pretrained)
            if on_meta:
                stack.enter_context(parameters_on_meta(name))
            task = build(config.model, "model", metadata)
        check_task(task, config)
        pretrained.fill_all_but(task.parameters())
        if config.train.precision in ("bf16", "fp16"):
            guard_recurrent_layers(task)
        start_training(task)
        return cls(task, pretrained, Initializer(task, config.seed) if on_meta else None)

    @property
    def in_memory(self) -> list[torch.nn.Parameter]:
        """The parameters that are neither on the meta device nor still in a file."""
        real = (parameter for parameter in self.task.parameters() if not parameter.is_meta)
        return [parameter for parameter in real if self.pretrained.in_file(parameter) is None]

    @property
    def replaced(self) -> dict[Any, Any]:
        """Each tensor that has taken the place of one on the meta device."""
        return self.initializer.replaced if self.initializer else {}

    def groups(self, config: Config) -> list[Group]:
        with self.pretrained:
            return parameter_groups(self.task, config)

    def initialize(
        self,
        then: Callable[[Module], None],
        as_if_whole: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        """Give the modules their values, children first. `then` may take each one's away again."""
        for name, module in list(children_first(self.task)):
            if self.initializer:
                with self.pretrained, as_if_whole():
                    self.initializer.run(name, module)
            then(module)

    def whole(self, device: torch.device) -> Task:
        if self.initializer:
            self.initialize(lambda module: None)
            self.initializer.require_all_set()
        self.pretrained.fill_all_but(())
        return self.task.to(device)

    def backed_by(self, weights: dict[str, Any]) -> Task:
        """Return the task on the CPU, with those very tensors for parameters where they fit.

        If they map a file, the model need not fit in memory.
        """
        by_parameter: dict[Parameter, torch.Tensor] = {}
        for name, own in self.task.state_dict(keep_vars=True).items():
            given = weights.get(name) if isinstance(own, Parameter) else None
            if given is not None and (given.shape, given.dtype) == (own.shape, own.dtype):
                # A file has a tied weight twice, and loading would copy one over the other.
                weights[name] = by_parameter.setdefault(own, given)
        before = {module: list(module.parameters(recurse=False)) for module in self.task.modules()}
        # A parent may write to its children's weights, so those of one shape share their memory.
        scratch: dict[Any, torch.Tensor] = {}

        def release(module: Module) -> None:
            for old in before[module]:
                if old in by_parameter and (real := self.replaced.get(old)) is not None:
                    real.data = scratch.setdefault((real.shape, real.dtype), torch.empty_like(real))

        self.initialize(release)  # for the buffers that it sets
        for old, values in by_parameter.items():
            self.pretrained.forget(parameter := self.replaced.get(old, old))
            parameter.data = values
        self.pretrained.fill_all_but(())
        return self.task
