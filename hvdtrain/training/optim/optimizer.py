"""Build the optimizer, set its learning rate, and move its state in and out."""

from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from hvdtrain.config.schema import OptimConfig
from hvdtrain.config.targets import build, locate
from hvdtrain.errors import UsageError
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.optim.lr_schedule import LrSchedule
from hvdtrain.training.progress import Progress
from hvdtrain.training.strides import dense_strides


class ScheduledOptimizer:
    """A torch optimizer whose settings always come from the config, never from a checkpoint."""

    def __init__(self, task: Task, optim: OptimConfig, schedule: LrSchedule, seed: int) -> None:
        self._settings, self._schedule, self._seed = optim, schedule, seed
        self.skip_norm, self.clip_value, self.lr = optim.skip_norm, optim.clip_value, optim.lr
        target = locate(optim._target_, "optim")
        arguments = {k: v for k, v in build(optim.arguments, "optim").items() if v is not None}
        groups = _groups(task, optim.decay_norms_and_biases)
        self._optimized = [parameter for group in groups for parameter in group["params"]]
        self._fused = _can_fuse(target, arguments, self._optimized)
        if self._fused:
            arguments["fused"] = True
        try:
            self.optimizer: Optimizer = target(groups, lr=optim.lr, **arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{optim._target_} refuses the keys under optim: {error}") from error
        self._base_lrs = [group["lr"] for group in self.optimizer.param_groups]
        self._parameters = dict(task.named_parameters())

    def set_lr(self, progress: Progress) -> None:
        """Set the learning rates for the step that follows `progress`."""
        factor = self._schedule.factor(progress.step, progress.examples, progress.microbatches)
        self.lr, self._step_number = self._settings.lr * factor, progress.step + 1
        for group, base_lr in zip(self.optimizer.param_groups, self._base_lrs, strict=True):
            group["lr"] = base_lr * factor

    def clip_factor(self, grad_norm: float) -> float:
        """Return what `optim.clip_norm` multiplies the gradient by, as in clip_grad_norm_."""
        limit = self._settings.clip_norm
        return min(1.0, limit / (grad_norm + 1e-6)) if limit else 1.0

    def step(self) -> None:
        if not self._fused:  # the fused ones draw no random numbers
            reseed(derive(self._seed, "optimizer", self._step_number), self._optimized[0].device)
        elif len(self.optimizer.state) < len(self._optimized):
            self._add_missing_momentum()
        self.optimizer.step()

    def _add_missing_momentum(self) -> None:
        """Fused SGD fails when only some parameters have momentum yet."""
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            for parameter in group["params"] if group.get("momentum") else ():
                if parameter.grad is not None and not state[parameter]:
                    state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def state_bytes(self) -> int:
        """Estimate the state's full size: SGD keeps a copy of the weights at most, others two."""
        defaults = self.optimizer.defaults
        is_sgd = isinstance(self.optimizer, SGD)
        copies = bool(defaults["momentum"]) if is_sgd else 2 + bool(defaults.get("amsgrad"))
        return copies * sum(p.nbytes for p in self._parameters.values() if p.requires_grad)

    def unallocated_bytes(self) -> int:
        return 0 if self.optimizer.state else self.state_bytes()

    def state_dict(self) -> dict[str, Any]:
        """Return the state by parameter name, so that regrouping parameters cannot misplace it."""
        state = self.optimizer.state
        known = {"params", *self.optimizer.defaults}
        return {
            "class": type(self.optimizer).__name__,
            "parameters": {name: state[p] for name, p in self._parameters.items() if p in state},
            # Some optimizers count their steps in the groups.
            "groups": [
                {key: value for key, value in group.items() if key not in known or key == "step"}
                for group in self.optimizer.param_groups
            ],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["class"] != type(self.optimizer).__name__:
            return
        packed = self.optimizer.state_dict()
        order = [p for group in self.optimizer.param_groups for p in group["params"]]
        numbers = {parameter: number for number, parameter in enumerate(order)}
        packed["state"] = {
            numbers[self._parameters[name]]: state
            for name, state in saved["parameters"].items()
            if self._parameters.get(name) in numbers
        }
        for group, extra in zip(packed["param_groups"], saved["groups"], strict=False):
            group.update(extra)
        self.optimizer.load_state_dict(packed)
        # Fused kernels walk memory, so state must be laid out like its (channels-last) parameter.
        for parameter, state in self.optimizer.state.items():
            for key, value in state.items():
                alike = torch.is_tensor(value) and value.shape == parameter.shape
                if alike and value.stride() != dense_strides(parameter):
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _groups(task: Task, decay_all: bool) -> list[dict[str, Any]]:
    groups = [{**group, "params": list(group["params"])} for group in task.parameter_groups()]
    grouped = {parameter for group in groups for parameter in group["params"]}
    if lost := [n for n, p in task.named_parameters() if p.requires_grad and p not in grouped]:
        raise UsageError(
            f"{type(task).__name__}.parameter_groups() leaves out {some(lost)}. "
            "Add them to a group, or freeze them with requires_grad_(False)."
        )
    if not decay_all:
        groups = [
            {**group, **settings, "params": [p for p in group["params"] if (p.dim() > 1) == matrix]}
            for group in groups
            for matrix, settings in ((True, {}), (False, {"weight_decay": 0.0}))
        ]
    return [group for group in groups if group["params"]]


def _can_fuse(target: Any, arguments: dict[str, Any], parameters: list[Any]) -> bool:
    return (
        target in (SGD, Adam, AdamW)
        and not any(arguments.get(key) for key in ("foreach", "differentiable", "dampening"))
        and arguments.get("fused", True)
        and all(p.dtype == torch.float32 and p.stride() == dense_strides(p) for p in parameters)
    )
