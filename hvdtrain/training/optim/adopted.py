"""An optimizer that the model has made itself. The model's hook sets its learning rates."""

from dataclasses import replace
from typing import Any

from omegaconf import OmegaConf
from torch.optim import SGD, Optimizer

from hvdtrain.config.schema import Config, ScheduleConfig, flatten
from hvdtrain.config.sources import SHIPPED
from hvdtrain.errors import UsageError
from hvdtrain.text import some
from hvdtrain.training.layout import Layout
from hvdtrain.training.optim.dividing import needs_whole_tensors
from hvdtrain.training.optim.groups import Group
from hvdtrain.training.optim.optimizer import REFUSED, ScheduledOptimizer
from hvdtrain.training.progress import Progress

_STILL_APPLY = (
    "scaling",
    "reference_batch",
    "reference_unit",
    "clip_norm",
    "clip_value",
    "skip_norm",
)


def config_beside(optimizer: Optimizer, config: Config) -> Config:
    """Return the config without a schedule, or refuse the keys that would have no effect."""
    given, defaults = config.to_dict(), Config().to_dict()
    defaults["optim"] |= OmegaConf.to_container(OmegaConf.load(SHIPPED / "optim/sgd.yaml"))
    for name in _STILL_APPLY:
        del given["optim"][name]
    usual, keys = flatten(defaults), flatten({k: given[k] for k in ("optim", "schedule")})
    if unused := [key for key, value in keys.items() if value != usual.get(key)]:
        raise UsageError(
            f"The model makes its own optimizer and schedule, so {some(unused, 4)} would have no "
            "effect. Set them through the model's arguments instead."
        )
    optim = replace(config.optim, scaling=config.optim.scaling or "none")
    optim.lr = float(optimizer.param_groups[0]["lr"] or 0)
    return replace(config, optim=optim, schedule=ScheduleConfig(shape="constant", warmup=0))


class AdoptedOptimizer(ScheduledOptimizer):
    def __init__(self, optimizer: Optimizer, *arguments: Any) -> None:
        self.optimizer = optimizer
        super().__init__(*arguments)

    def set_lr(self, progress: Progress) -> None:
        self._step_number = progress.step + 1
        self._written = [(rate or 0) * self._schedule.peak_factor for rate in self._lrs()]

    def step(self, *arguments: Any) -> None:
        if self._schedule.peak_factor == 1:
            return super().step(*arguments)
        own = self._lrs()
        self._write(self._written)
        super().step(*arguments)
        self._write(own)

    def state_copies(self) -> int:
        is_sgd = isinstance(self.optimizer, SGD)
        return bool(self.optimizer.defaults["momentum"]) if is_sgd else 2

    def _has_foreign_rates(self) -> bool:
        return False

    def _construct(
        self, config: Config, groups: list[Group] | None, layout: Layout
    ) -> tuple[Optimizer, bool]:
        optimizer, kind = self.optimizer, type(self.optimizer)
        if reason := next((REFUSED[base] for base in kind.__mro__ if base in REFUSED), None):
            raise UsageError(
                f"The model's optimizer, {kind.__name__}, {reason.partition('. ')[0]}. Let the "
                "model make another, such as Adam."
            )
        if layout.pieces:
            if obstacle := _against_sharding(optimizer, config):
                raise UsageError(
                    f"The model's own {kind.__name__} cannot be divided among the ranks, since "
                    f"{obstacle}, or set train.shard=none."
                )
            for group in optimizer.param_groups:
                group["params"] = [layout.pieces.get(p, p) for p in group["params"]]
        return optimizer, False


def _against_sharding(optimizer: Optimizer, config: Config) -> str | None:
    """Return the reason, and the start of the remedy."""
    if needs_whole_tensors(type(optimizer)):
        return "it may need whole tensors. Use SGD, Adam or AdamW"
    if optimizer.state:
        return "it has state before the first step. Let it start with none"
    if config.train.exact and optimizer.defaults.get("fused"):
        return "it has fused=True and train.exact is set. Give it fused=False"
    return None
