"""Read what `configure_optimizers` returns, step its schedulers, and keep their state."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from hvdtrain.errors import UsageError
from hvdtrain.recipes.lightning.inspection import overrides
from hvdtrain.recipes.lightning.trainer import Trainer
from hvdtrain.text import some

USE_PHASES = "Write a task with phases, each with its loss and optimizer: see docs/phases.md."
_KEYS = ("optimizer", "lr_scheduler", "monitor")


@dataclass
class SchedulerConfig:
    """The keys are Lightning's."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def configure(trainer: Trainer, steps: int) -> Optimizer | None:
    """Give the trainer the module's optimizer and schedulers."""
    where = f"{type(trainer.lightning_module).__name__}.configure_optimizers"
    optimizers, schedulers, monitor = _sorted_out(trainer, where)
    if len(optimizers) > 1:
        raise UsageError(f"{where} returns {len(optimizers)} optimizers. {USE_PHASES}")
    if not optimizers:
        if overrides(trainer.lightning_module, "configure_optimizers"):
            trainer.findings.warn(f"{where} returns no optimizer, so the config's optim is used.")
        return None
    trainer.optimizers[:] = optimizers
    for given in schedulers:
        config = _scheduler_config(given, monitor, where, trainer)
        if getattr(config.scheduler, "optimizer", optimizers[0]) is not optimizers[0]:
            raise UsageError(f"{where} returns a scheduler without its optimizer. Return both.")
        if isinstance(config.scheduler, OneCycleLR) and config.interval == "step":
            _check_length(config.scheduler.total_steps, steps // config.frequency, trainer)
        trainer.lr_scheduler_configs.append(config)
    return optimizers[0]


def _sorted_out(trainer: Trainer, where: str) -> tuple[list[Any], list[Any], str | None]:
    given = trainer.call("configure_optimizers")
    several = isinstance(given, list | tuple)
    if several and len(given) == 2 and isinstance(given[0], list | tuple):
        schedulers = given[1] if isinstance(given[1], list | tuple) else [given[1]]
        optimizers, monitor = list(given[0]), None
    else:
        items = given if several else [] if given is None else [given]
        dicts = [item if isinstance(item, Mapping) else {"optimizer": item} for item in items]
        for key in sorted({key for each in dicts for key in each} - set(_KEYS)):
            trainer.findings.warn(
                f"{where} returns the key {key!r}, which Lightning ignores too. Remove it, or put "
                "it in a dict under 'lr_scheduler'."
            )
        optimizers = [each.get("optimizer") for each in dicts]
        schedulers = [each["lr_scheduler"] for each in dicts if each.get("lr_scheduler")]
        monitor = dicts[0].get("monitor") if dicts else None
    if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise UsageError(
            f"{where} must return an optimizer, ([optimizer], [schedulers]), or a dict with the "
            "keys 'optimizer' and 'lr_scheduler'."
        )
    return optimizers, list(schedulers), monitor


def _scheduler_config(
    given: Any, monitor: str | None, where: str, trainer: Trainer
) -> SchedulerConfig:
    keys = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    for key in sorted(keys.keys() - {field.name for field in fields(SchedulerConfig)}):
        trainer.findings.warn(f"{where} gives a scheduler the unknown key {key!r}. Remove it.")
        del keys[key]
    if not hasattr(keys.get("scheduler"), "state_dict"):
        raise UsageError(f"{where} needs a torch scheduler, alone or under the key 'scheduler'.")
    follows = isinstance(keys["scheduler"], ReduceLROnPlateau)
    config = SchedulerConfig(**{"reduce_on_plateau": follows, "monitor": monitor, **keys})
    if config.interval not in ("step", "epoch"):
        raise UsageError(f"{where} has interval={config.interval!r}. Use 'step' or 'epoch'.")
    if config.reduce_on_plateau and not config.monitor:
        raise UsageError(f"{where} has a plateau scheduler. Give it a logged name as 'monitor'.")
    return config


def _check_length(length: int, steps: int, trainer: Trainer) -> None:
    problem = (
        f"OneCycleLR has {length:,} steps, but the run has {steps:,}. "
        "Give it total_steps=self.trainer.estimated_stepping_batches."
    )
    if length < steps:
        raise UsageError(problem)
    if length > steps:
        trainer.findings.warn(problem)


class Schedulers:
    """A checkpoint gets what has changed, so lambdas and lengths come from today's code."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._configs = trainer, trainer.lr_scheduler_configs
        self._built = [dict(_values(config.scheduler)) for config in self._configs]

    def step(self, interval: str, count: int, plateau: bool) -> None:
        """`count` is of the epochs that are over, or of this epoch's steps."""
        trainer = self._trainer
        for config in self._configs:
            is_due = config.interval == interval and count % config.frequency == 0
            if not is_due or config.reduce_on_plateau != plateau:
                continue
            value = trainer.callback_metrics.get(config.monitor) if plateau else None
            if plateau and value is None:
                problem = (
                    f"A scheduler monitors {config.monitor!r}, but the logged values are "
                    f"{some(trainer.callback_metrics) or 'none'}. Log it, or evaluate sooner."
                )
                if config.strict:
                    raise UsageError(problem)
                trainer.findings.warn(problem)
                continue
            with warnings.catch_warnings():
                # A schedule moves on over a skipped step.
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step")
                if overrides(trainer.lightning_module, "lr_scheduler_step"):
                    trainer.call("lr_scheduler_step", config.scheduler, value)
                else:
                    config.scheduler.step(*[value] * plateau)

    def state_dict(self) -> dict[str, Any]:
        states = [
            {
                path: v
                for path, v in _values(config.scheduler)
                if _differs(v, built.get(path, built))
            }
            for config, built in zip(self._configs, self._built, strict=True)
        ]
        return {
            "kinds": self._kinds(),
            "states": states,
            "rates": [g["lr"] for g in self._groups()],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if (saved["kinds"], len(saved["rates"])) != (self._kinds(), len(self._groups())):
            raise UsageError(
                "configure_optimizers returns other schedulers or groups than when the run was "
                "saved. Restore them, or start another run with train.init_from."
            )
        for config, values in zip(self._configs, saved["states"], strict=True):
            _restored(config.scheduler, values)
        for group, rate in zip(self._groups(), saved["rates"], strict=True):
            group["lr"] = rate

    def group_sizes(self) -> list[tuple[int, int]]:
        return [(id(group), len(group["params"])) for group in self._groups()]

    def _kinds(self) -> list[str]:
        return [type(config.scheduler).__name__ for config in self._configs]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._trainer.optimizers for group in each.param_groups]


def _parts(value: Any) -> Any:
    """Return the inside of a container or a scheduler, which may hold another scheduler."""
    if isinstance(value, Optimizer | torch.nn.Module):
        return None
    if hasattr(value, "state_dict"):
        return value.state_dict()
    return value if isinstance(value, dict | list) and not _is_plain(value) else None


def _values(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield copies of all that a checkpoint can hold of a scheduler, by path."""
    if _is_plain(value):
        yield path, list(value) if isinstance(value, list) else value
    elif (parts := _parts(value)) is not None:
        for key, item in parts.items() if isinstance(parts, dict) else enumerate(parts):
            yield from _values(item, (*path, key))


def _restored(value: Any, saved: Mapping[tuple[Any, ...], Any]) -> Any:
    if () in saved or not saved:
        return saved.get((), value)
    parts = _parts(value)
    for key in dict.fromkeys(path[0] for path in saved):
        inner = {path[1:]: item for path, item in saved.items() if path[0] == key}
        parts[key] = _restored(parts.get(key) if isinstance(parts, dict) else parts[key], inner)
    if parts is not value:
        value.load_state_dict(parts)
    return value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.number | torch.Tensor | None)


def _differs(value: Any, built: Any) -> bool:
    # A tensor may have changed in place.
    return "tensor" in repr(value) or repr(value) != repr(built)
