"""Drive a torch scheduler: that of `schedule._target_`, or the one behind `shape=plateau`."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hvdtrain.config.schema import Config
from hvdtrain.config.targets import build, locate, parameters
from hvdtrain.errors import UsageError
from hvdtrain.training.optim.running_values import as_built, changed
from hvdtrain.training.progress import Progress

# Arguments that get the run's length, unless the config gives them.
_LENGTHS = ("total_steps", "T_max", "num_training_steps")


class Scheduler:
    """The scheduler works on `rates`, which are not scaled to the global batch, and nor are its
    arguments. So they mean the same on any cluster, as `optim.lr` does.
    """

    def __init__(self, optimizer: Optimizer, config: Config, total_steps: int) -> None:
        self._groups = lambda: optimizer.param_groups
        self._by_epoch = config.schedule.interval == "epoch"
        self.rates = self._bases = [group["lr"] for group in optimizer.param_groups]
        self._steps, self._length = 0, self._length_of(config, total_steps)
        with self._unscaled():
            self._scheduler = self._build(optimizer, config)
        self._built = as_built(self._scheduler.state_dict())
        self._follows_score = isinstance(self._scheduler, ReduceLROnPlateau)
        self._settings = {**config.schedule.arguments, "interval": config.schedule.interval}
        self._check(config)

    def advance(self, progress: Progress) -> None:
        """Step up to the step that follows `progress`."""
        due = progress.epoch if self._by_epoch else progress.step
        # The run's length is an estimate where epochs differ, and OneCycleLR fails past its end.
        due = min(due, getattr(self._scheduler, "total_steps", due + 1) - 1)
        while self._steps < due and not self._follows_score:
            with self._unscaled():
                self._scheduler.step()
            self._steps += 1

    def note_score(self, score: float, is_first: bool) -> None:
        if self._follows_score:
            if is_first:  # an earlier best would be of another metric or set
                self._scheduler.best = self._scheduler.mode_worse
            with self._unscaled():
                self._scheduler.step(score)

    def state_dict(self) -> dict[str, Any]:
        return {
            "class": type(self._scheduler).__name__,
            "state": changed(self._scheduler.state_dict(), self._built),
            "steps": self._steps,
            "settings": self._settings,
            "length": self._length,
            "rates": self.rates,
            "bases": self._bases,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        is_alike = saved["class"] == type(self._scheduler).__name__
        is_same = (saved["settings"], saved["length"]) == (self._settings, self._length)
        if not (is_alike and len(saved["rates"]) == len(self.rates)):
            return  # an allowed change: the new one catches up by stepping
        if not (is_same or self._follows_score):
            return  # so does this, since torch's work each rate out from the one before
        self._scheduler.load_state_dict({**self._scheduler.state_dict(), **saved["state"]})
        triples = zip(saved["rates"], saved["bases"], self._bases, strict=True)
        self.rates = [rate * (new / old) if old else new for rate, old, new in triples]
        self._steps = saved["steps"]

    @contextlib.contextmanager
    def _unscaled(self) -> Iterator[None]:
        in_use = [group["lr"] for group in self._groups()]
        for group, rate in zip(self._groups(), self.rates, strict=True):
            group["lr"] = rate
        with warnings.catch_warnings():
            # A schedule moves on over a skipped step, as after a resume.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step")
            yield
        self.rates = [float(group["lr"]) for group in self._groups()]
        for group, rate in zip(self._groups(), in_use, strict=True):
            group["lr"] = rate

    def _length_of(self, config: Config, total_steps: int) -> int | None:
        if not self._by_epoch:
            return total_steps
        return None if config.train.max_steps else config.train.epochs

    def _build(self, optimizer: Optimizer, config: Config) -> Any:
        schedule, mode = config.schedule, config.eval.direction
        node = {"_target_": schedule._target_, **schedule.arguments}
        if not schedule._target_:
            floors = [(schedule.final or 0) * rate for rate in self._bases]
            node = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "min_lr": floors}
            node |= {"factor": schedule.factor, "patience": schedule.patience, "eps": 0}
        target = locate(node["_target_"], "schedule")
        if isinstance(target, type) and issubclass(target, ReduceLROnPlateau):
            node.setdefault("mode", mode)
        if self._length and "steps_per_epoch" not in node:
            node = {name: self._length for name in _LENGTHS if name in parameters(target)} | node
        try:
            return build(node, "schedule", {"optimizer": optimizer})
        except (TypeError, ValueError, KeyError) as error:
            raise UsageError(
                f"{node['_target_']} rejects its arguments, the keys under schedule: {error}"
            ) from error

    def _check(self, config: Config) -> None:
        name, length = type(self._scheduler).__name__, self._length or 0
        if (last := getattr(self._scheduler, "total_steps", length)) < length:
            raise UsageError(
                f"{name} ends after {last:,} steps, but the run has {length:,}. Remove its "
                "total_steps (or epochs and steps_per_epoch), so that it takes the run's length, "
                "or shorten the run."
            )
        if self._follows_score and not config.val_nodes():
            raise UsageError(f"{name} needs validation scores, but there is no data.val. Add one.")
        if self._follows_score and self._scheduler.mode != config.eval.direction:
            raise UsageError(
                f"schedule.mode={self._scheduler.mode} does not fit "
                f"eval.metric={config.eval.metric}, which {name} follows. Remove schedule.mode, or "
                "change eval.metric."
            )
