"""Build the optimizer, set its learning rates, and step it."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer, SparseAdam

from hvdtrain.config.schema import Config, OptimConfig
from hvdtrain.config.targets import build, locate, parameters
from hvdtrain.distributed.world import World
from hvdtrain.errors import UsageError
from hvdtrain.seeding import derive, reseed
from hvdtrain.task import Task
from hvdtrain.text import some
from hvdtrain.training.layout import Layout, ShardingError
from hvdtrain.training.optim.dividing import couples_parameters
from hvdtrain.training.optim.groups import Group, groups_within, parameter_groups
from hvdtrain.training.optim.lr_schedule import LrSchedule
from hvdtrain.training.optim.muon import Muon, muon_groups
from hvdtrain.training.optim.optimizer_state import OptimizerState
from hvdtrain.training.optim.schedule_free import has_modes, restoring
from hvdtrain.training.optim.scheduler import Scheduler
from hvdtrain.training.progress import Progress
from hvdtrain.training.selection import Selection
from hvdtrain.training.strides import dense_strides

log = logging.getLogger(__name__)

REFUSED: dict[type, str] = {
    LBFGS: "takes the gradient several times in one step. Choose another, such as optim=adam.",
    SparseAdam: (
        "needs sparse gradients, but hvdtrain sums dense ones across ranks. Use optim=adam, which "
        "trains sparse embeddings too."
    ),
}


class _PausedError(Exception):
    """Leaves `optimizer.step(closure)` at the point where it asks for the gradient."""


class _DividedState:
    def __init__(self, state: dict[Any, Any]) -> None:
        self.clear = state.clear

    def __getattr__(self, *_: Any) -> NoReturn:
        raise ShardingError(
            "run.optimizer.state is divided among the ranks, so a hook can only clear it. To read "
            "or change it, set train.shard=none."
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = __len__ = __getattr__


class ScheduledOptimizer:
    """A torch optimizer whose settings always come from the config, never from a checkpoint."""

    def __init__(
        self,
        task: Task,
        config: Config,
        schedule: LrSchedule,
        total_steps: int,
        layout: Layout | None = None,
        groups: list[Group] | None = None,
        selection: Selection | None = None,
    ) -> None:
        """`groups` are the task's, if it was asked before `layout` replaced its parameters."""
        optim, layout = config.optim, layout or Layout(World())
        self._settings, self._pieces = optim, layout.pieces
        self._is_divided = layout.is_sharded
        self._task, self._schedule, self._seed = task, schedule, config.seed
        self.skip_norm, self.clip_value = optim.skip_norm, optim.clip_value
        self._selection = selection or Selection(task)
        self.optimizer, self._fused = self._construct(config, groups, layout)
        self._optimized = [p for group in self.optimizer.param_groups for p in group["params"]]
        self._parameters = dict(task.named_parameters())
        optimized, named = set(self._optimized), self._selection.named_parameters()
        self._left_out = {n: p for n, p in named if layout.pieces.get(p, p) not in optimized}
        self._needs_closure = _needs_closure(self.optimizer)
        if has_modes(self.optimizer):
            self.optimizer.train()  # type: ignore[attr-defined]
        self._base_lrs, self._step_number = self._lrs(), 0
        # The group whose rate is `lr` in the metrics: the first that goes by optim.lr, if any does.
        self._main = next((n for n, lr in enumerate(self._base_lrs) if lr == optim.lr), 0)
        uses_torchs = config.schedule._target_ or config.schedule.shape == "plateau"
        self.scheduler = Scheduler(self.optimizer, config, total_steps) if uses_torchs else None
        self._state = OptimizerState(
            self.optimizer, {name: layout.pieces.get(p, p) for name, p in self._parameters.items()}
        )
        self._written, self._has_warned = self._base_lrs, False

    def set_lr(self, progress: Progress) -> None:
        """Set the learning rates for the step that follows `progress`."""
        factor = self._schedule.factor(progress.step, progress.examples, progress.microbatches)
        if self.scheduler:
            self.scheduler.advance(progress)
        rates = self.scheduler.rates if self.scheduler else self._base_lrs
        self._written, self._step_number = [rate * factor for rate in rates], progress.step + 1
        self._write(self._written)

    def rates(self) -> dict[str, float]:
        """Return `lr`, and where the groups differ each one's, by its name or number."""
        rates, groups = [float(rate or 0) for rate in self._written], self.optimizer.param_groups
        if len(set(self._base_lrs)) == 1 == len(set(rates)):
            return {"lr": rates[0]}
        each = {f"lr/{group.get('name', n)}": rates[n] for n, group in enumerate(groups)}
        return {"lr": rates[self._main], **each}

    def check_untouched(self, who: str) -> None:
        """Refuse what a hook may do to the model or the optimizer, and a step would not follow."""
        known, now = set(self._parameters.values()), dict(self._task.named_parameters())
        if new := [name for name, p in now.items() if p.requires_grad and p not in known]:
            raise UsageError(
                f"{who} has added or replaced {some(new, 4)}, which would never train and could "
                "not be resumed. Make all layers in the task's constructor, freeze those that must "
                "wait, and unfreeze them in the hook."
            )
        if (renamed := sorted(self._parameters.keys() - now.keys())) and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{who} has renamed or removed {some(renamed, 4)}, so checkpoints from here on do "
                "not fit the task that a resume or an export builds. Prune or parametrize layers "
                "in the constructor (prune.identity), and change only their masks in a hook."
            )
        if self._has_foreign_rates():
            raise UsageError(
                f"{who} has changed the optimizer's learning rates or groups, which the schedule "
                "would overwrite. Name a torch scheduler in schedule._target_ instead, and give "
                "groups in parameter_groups()."
            )

    @contextlib.contextmanager
    def as_hooks_see_it(self) -> Iterator[None]:
        """Put the task's parameters in the groups, and refuse a look at a part of the state."""
        if not self._is_divided:
            yield
            return
        optimizer, wholes = self.optimizer, {piece: p for p, piece in self._pieces.items()}
        lists = [(group["params"], list(group["params"])) for group in optimizer.param_groups]
        state, optimizer.state = optimizer.state, _DividedState(optimizer.state)  # type: ignore[assignment]
        for live, pieces in lists:
            live[:] = [wholes.get(piece, piece) for piece in pieces]
        try:
            yield
        finally:
            optimizer.state = state
            for live, pieces in lists:
                live[:] = pieces

    def clip_factor(self, grad_norm: float) -> float:
        """Return what `optim.clip_norm` multiplies the gradient by, as in clip_grad_norm_."""
        limit = self._settings.clip_norm
        return min(1.0, limit / (grad_norm + 1e-6)) if limit else 1.0

    def at_gradient_point(self) -> contextlib.AbstractContextManager[None]:
        """An optimizer that takes a closure may want the gradient elsewhere than at the weights."""
        return self._until_closure() if self._needs_closure else contextlib.nullcontext()

    def step(self, loss: float = math.nan) -> None:
        if thawed := [name for name, p in self._left_out.items() if p.requires_grad]:
            raise UsageError(
                f"{some(thawed, 4)} are no longer frozen, but the optimizer does not have them. "
                f"Let {type(self._task).__name__}.parameter_groups() return frozen parameters too."
            )
        if not self._fused:  # the fused ones draw no random numbers
            self._reseed()
        elif len(self.optimizer.state) < len(self._optimized):
            self._add_missing_momentum()
        if self._needs_closure:
            losses = [loss]
            self.optimizer.step(lambda: losses.pop() if losses else self._refuse_second_gradient())
        else:
            self.optimizer.step()
        self._written = self._lrs()  # some work out their own

    def unallocated_bytes(self) -> int:
        """Estimate the state that this rank is yet to get."""
        own = (self._pieces.get(p, p) for p in self._selection.parameters() if p.requires_grad)
        return 0 if self.optimizer.state else self.state_copies() * sum(p.nbytes for p in own)

    def state_bytes(self) -> int:
        """Estimate the whole state, on all ranks together."""
        trained = (p for p in self._selection.parameters() if p.requires_grad)
        return self.state_copies() * sum(parameter.nbytes for parameter in trained)

    def state_copies(self) -> int:
        return state_copies(self._settings)

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._state.load_state_dict(saved)

    def _lrs(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _write(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _has_foreign_rates(self) -> bool:
        return self._lrs() != self._written

    def _construct(
        self, config: Config, groups: list[Group] | None, layout: Layout
    ) -> tuple[Optimizer, bool]:
        groups = [
            {**group, "params": [layout.replaced.get(p, p) for p in group["params"]]}
            for group in groups or parameter_groups(self._task, config)
        ]
        groups = groups_within(groups, self._selection, config.optim)
        return _build(self._task, config, groups, layout)

    def _reseed(self) -> None:
        purpose = f"optimizer {self._selection.name}".rstrip()
        reseed(derive(self._seed, purpose, self._step_number), self._optimized[0].device)

    @contextlib.contextmanager
    def _until_closure(self) -> Iterator[None]:
        """Begin a step and undo it afterwards. `step` then begins it again, with the gradient."""

        def pause() -> NoReturn:
            raise _PausedError

        with restoring(self.optimizer):
            self._reseed()
            with contextlib.suppress(_PausedError):
                self.optimizer.step(pause)
            yield

    def _refuse_second_gradient(self) -> NoReturn:
        raise UsageError(f"{self._settings._target_} {REFUSED[LBFGS]}")

    def _add_missing_momentum(self) -> None:
        """Fused SGD fails when only some parameters have momentum yet."""
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            for parameter in group["params"] if group.get("momentum") else ():
                if parameter.grad is not None and not state[parameter]:
                    state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def state_copies(optim: OptimConfig) -> int:
    """Estimate the state, in copies of the weights: SGD keeps one at most, and others two."""
    if SGD in getattr(locate(optim._target_, "optim"), "__mro__", ()):
        return bool(optim.arguments.get("momentum"))
    return 2 + bool(optim.arguments.get("amsgrad"))


def may_fuse(config: Config) -> bool:
    """A fused kernel rounds a tensor's last elements differently, and a shard moves those."""
    arguments = {name: value for name, value in config.optim.arguments.items() if value is not None}
    return (
        locate(config.optim._target_, "optim") in (SGD, Adam, AdamW)
        and not any(arguments.get(key) for key in ("foreach", "differentiable", "dampening"))
        and arguments.get("fused", True)
        and not (config.train.exact and config.train.shard != "none")
    )


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = parameters(optimizer.step).get("closure")
    return closure is not None and closure.default is closure.empty


def _build(
    task: Task, config: Config, groups: list[Group], layout: Layout
) -> tuple[Optimizer, bool]:
    """Return the optimizer, and whether it is one of torch's fused ones."""
    optim = config.optim
    target = locate(optim._target_, "optim")
    bases = getattr(target, "__mro__", ())
    if reason := next((REFUSED[base] for base in bases if base in REFUSED), None):
        raise UsageError(f"optim._target_={optim._target_} {reason}")
    arguments = {k: v for k, v in build(optim.arguments, "optim").items() if v is not None}
    for name in ("momentum", "weight_decay", "eps"):
        if arguments.get(name) == math.inf:
            raise UsageError(f"optim.{name} is inf, but must be finite.")
    if Muon in bases:
        groups = muon_groups(task, groups)
    own = [{**g, "params": [layout.pieces.get(p, p) for p in g["params"]]} for g in groups]
    if fused := may_fuse(config) and all(_can_fuse(p) for group in own for p in group["params"]):
        arguments["fused"] = True
    make = functools.partial(target, lr=optim.lr, **arguments)
    try:
        optimizer = make(own)
    except (TypeError, ValueError) as error:
        mixed = (" Use optim=muon, which trains the other parameters with AdamW.") * (
            "only supports 2D" in str(error)
        )
        raise UsageError(
            f"{optim._target_} rejects its arguments, the keys under optim: {error}{mixed}"
        ) from error
    if layout.has_owners and (reason := _why_indivisible(optimizer, make, groups)):
        raise UsageError(
            f"{optim._target_} {reason}, so its state cannot be sharded across ranks. Choose "
            "another optimizer, or set train.shard=none."
        )
    return optimizer, fused


def _why_indivisible(optimizer: Optimizer, make: Any, groups: list[Group]) -> str | None:
    if _needs_closure(optimizer):
        return "takes the gradient at weights other than the model's current ones"
    if has_modes(optimizer):
        return "uses different weights for evaluation and training"
    try:
        is_coupled = type(optimizer) is not Muon and couples_parameters(make, groups)
    except Exception as error:
        return f"fails when only some parameters have gradients ({type(error).__name__}: {error})"
    return "lets each parameter's update depend on the others" if is_coupled else None


def _can_fuse(parameter: torch.Tensor) -> bool:
    return parameter.dtype == torch.float32 and parameter.stride() == dense_strides(parameter)
