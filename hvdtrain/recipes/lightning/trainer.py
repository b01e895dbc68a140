"""What a module finds in `self.trainer`: one device, which is given every microbatch."""

import logging
import os
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from hvdtrain.errors import UsageError
from hvdtrain.recipes.lightning.inspection import overrides, positional
from hvdtrain.recipes.lightning.logs import Results

log = logging.getLogger(__name__)

NO_LOGGER = (
    "What goes to self.logger is dropped. Use self.log for numbers, and a hvdtrain.Hook, which "
    "has run.log_image and run.log_text, for images and text."
)
# A module has these from `configure_optimizers` on, in a job that trains.
OF_A_RUN = (
    *("max_epochs", "max_steps", "estimated_stepping_batches", "num_training_batches"),
    *("accumulate_grad_batches", "gradient_clip_val", "log_every_n_steps", "precision"),
)


class MissingError(UsageError, AttributeError):
    """`hasattr` still works."""


class Findings:
    """What shows only when a module runs. The rehearsal meets most of it before step 1."""

    def __init__(self) -> None:
        self._warnings: dict[str, None] = {}
        self._refusal, self._is_listed = "", False

    def warn(self, text: str) -> None:
        if self._is_listed and text not in self._warnings:
            log.warning(text)
        self._warnings[text] = None

    def refuse(self, text: str) -> NoReturn:
        # The rehearsal passes over a trial's errors, so `listed` raises it again.
        self._refusal = text
        raise UsageError(text)

    def listed(self) -> list[str]:
        """Return the warnings so far. Later ones are shown as they come."""
        if self._refusal:
            raise UsageError(self._refusal)
        self._is_listed = True
        return list(self._warnings)


class _NoLogger:
    """Takes any call, such as `self.logger.experiment.add_image(...)`."""

    # Paths are built from these.
    name, version = "lightning_logs", 0

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._trainer.log_dir if name.endswith("dir") else self

    def __call__(self, *arguments: Any, **named: Any) -> "_NoLogger":
        self._trainer.findings.warn(NO_LOGGER)
        return self


class _Strategy(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise MissingError(lacking(f"strategy.{name}"))


class Trainer:
    """The names are Lightning's, down to `_accelerator_connector`: its own methods read them."""

    world_size = num_devices = num_nodes = 1
    local_rank = node_rank = 0
    limit_train_batches = limit_val_batches = 1.0
    barebones = fast_dev_run = testing = False
    progress_bar_callback = checkpoint_callback = early_stopping_callback = None
    callbacks = ()
    _logger_connector = SimpleNamespace(should_reset_tensors=lambda method: False)
    _accelerator_connector = SimpleNamespace(is_distributed=False)

    def __init__(self, module: Any = None, loaders: Callable[[], Any] = lambda: None) -> None:
        self.lightning_module = self.model = module
        self._loaders, self._results, self.findings = loaders, Results(), Findings()
        self.logger = _NoLogger(self)
        self.loggers = [self.logger]
        self.default_root_dir = self.log_dir = os.getcwd()
        self.global_step = self.current_epoch = 0
        self.should_stop = False
        self.callback_metrics: dict[str, torch.Tensor] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self.lr_scheduler_configs: list[Any] = []
        self.strategy = _Strategy(
            _lightning_optimizers=self.optimizers,
            all_gather=self._all_gather,
            reduce=_unchanged,
            broadcast=_unchanged,
            barrier=lambda name=None: None,
        )
        # "train", "validate" or "predict"; and whether this rank has a microbatch to itself.
        self.stage, self.in_microbatch = "train", False
        self.has_folder, self.rehearses = True, False
        self._compiled: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name in OF_A_RUN:
            raise MissingError(
                f"self.trainer.{name} is known only in training, from configure_optimizers on. "
                "Read it there, or make it an argument of the module."
            )
        raise MissingError(lacking(name))

    def __reduce__(self) -> tuple[Any, ...]:
        """A DataModule's bound `collate_fn` would take the whole model to the loader workers."""
        return Trainer, ()

    @property
    def is_global_zero(self) -> bool:
        """No other rank runs this microbatch, but all run a hook."""
        return self.in_microbatch or self.has_folder

    @property
    def global_rank(self) -> int:
        return int(not self.is_global_zero)

    @property
    def training(self) -> bool:
        return self.stage == "train"

    @property
    def sanity_checking(self) -> bool:
        return self.stage == "validate" and self.rehearses

    @property
    def validating(self) -> bool:
        return self.stage == "validate" and not self.sanity_checking

    @property
    def evaluating(self) -> bool:
        return self.validating

    @property
    def predicting(self) -> bool:
        return self.stage == "predict"

    @property
    def logged_metrics(self) -> dict[str, torch.Tensor]:
        return self.callback_metrics

    @property
    def datamodule(self) -> Any:
        loaders = self._loaders()
        return loaders.ready(alone=True) if loaders and loaders.is_datamodule else None

    @property
    def train_dataloader(self) -> Any:
        found = (loaders := self._loaders()) and loaders.of("train", alone=True)
        return found[0] if found else None

    @property
    def val_dataloaders(self) -> Any:
        found = (loaders := self._loaders()) and loaders.of("val", alone=True)
        return found[0] if found and len(found) == 1 else found

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the module, if the user has written it."""
        module = self.lightning_module
        if not overrides(module, method):
            return None
        function, module._current_fx_name = getattr(module, method), method
        try:
            return self._compiled.get(method, function)(*positional(function, *arguments))
        finally:
            module._current_fx_name = None

    def compile_step(self, compiled: Callable[[Any], Any]) -> None:
        self._compiled["training_step"] = compiled(self.lightning_module.training_step)
        # Traced, it would be compiled again for each length of its list.
        vars(self._results)["log"] = torch.compiler.disable(self._results.log)

    def note(self, values: Mapping[str, float]) -> None:
        self.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})

    def _all_gather(self, tensor: Any, *arguments: Any, **options: Any) -> Any:
        if self.in_microbatch and self.training:
            self.findings.refuse(
                "training_step calls self.all_gather, but ranks may run different numbers of "
                "microbatches, and the loss would depend on their number. For a loss over the "
                "whole global batch, write a task with a joint loss: see docs/joint-losses.md."
            )
        return tensor  # an epoch's lists are whole already


def lacking(name: str) -> str:
    return (
        f"There is no Lightning Trainer here, and no self.trainer.{name}. Make it an argument of "
        "the module, or move that work to a hvdtrain.Hook."
    )


def _unchanged(value: Any, *arguments: Any, **options: Any) -> Any:
    return value
