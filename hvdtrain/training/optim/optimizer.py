"""Build the optimizer, set its rate, and move its state in and out."""

import inspect
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from hvdtrain.config.schema import OptimConfig
from hvdtrain.config.targets import build, locate
from hvdtrain.errors import UsageError
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.parallel.bucket import dense_strides


def scaling_rule(optim: OptimConfig) -> str:
    target = locate(optim._target_, "optim")
    is_sgd = isinstance(target, type) and issubclass(target, SGD)
    return optim.scaling or ("linear" if is_sgd else "sqrt")


class ScheduledOptimizer:
    """A torch optimizer whose settings always come from the config, never from a checkpoint."""

    def __init__(self, task: Task, optim: OptimConfig) -> None:
        target = locate(optim._target_, "optim")
        arguments = {k: v for k, v in build(optim.arguments, "optim").items() if v is not None}
        groups = _groups(task, optim.decay_norms_and_biases)
        parameters = [parameter for group in groups for parameter in group["params"]]
        self.fused = _can_fuse(target, arguments, parameters)
        if self.fused:
            arguments["fused"], target = True, _without_dynamo(target)
        try:
            self.optimizer: Optimizer = target(groups, lr=optim.lr, **arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{optim._target_} refuses the keys under optim: {error}") from error
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self._parameters, self._count = dict(task.named_parameters()), len(parameters)

    def step(self, factor: float) -> None:
        """Take a step at `factor` times each group's configured rate."""
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
            if self.fused and group.get("momentum") and len(self.optimizer.state) < self._count:
                # Fused SGD fails when only some parameters have momentum yet.
                for parameter in group["params"]:
                    if parameter.grad is not None and not self.optimizer.state[parameter]:
                        self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(
                            parameter
                        )
        self.optimizer.step()

    def state_bytes(self) -> int:
        """Estimate the state's full size: SGD keeps a copy of the weights at most, others two."""
        defaults = self.optimizer.defaults
        is_sgd = isinstance(self.optimizer, SGD)
        copies = bool(defaults["momentum"]) if is_sgd else 2 + bool(defaults.get("amsgrad"))
        return copies * sum(p.nbytes for p in self._parameters.values() if p.requires_grad)

    def bytes_to_come(self) -> int:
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


def _without_dynamo(target: Any) -> type:
    """Return the optimizer without the guards that keep torch.compile out of it.

    Their first call imports the compiler, which is a third of a rank's start-up time.
    """
    names = ("add_param_group", "state_dict", "load_state_dict")
    methods = {name: inspect.unwrap(getattr(target, name)) for name in names}
    methods["step"] = torch.no_grad()(inspect.unwrap(target.step))
    # This keeps torch from wrapping it for hooks, of which there are none: 0.1 ms a step.
    methods["step"].hooked = True
    return type(target.__name__, (target,), methods)
