"""One validation run of a module: its start, its microbatches, and its end on every rank."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from hvdtrain.modes import in_eval_mode, set_modes
from hvdtrain.recipes.lightning.logs import Entry, Tally, with_bare_names
from hvdtrain.recipes.lightning.metrics import Metrics
from hvdtrain.recipes.lightning.microbatch import Record
from hvdtrain.recipes.lightning.trainer import Trainer
from hvdtrain.seeding import derive, reseed

# The name under which a loss that `validation_step` returns is averaged.
RETURNED = "returned loss"
_BESIDE_LOSS = {"val", "valid", "validation", "eval", "epoch", "avg", "mean", "total"}


class Validation:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        # The layers in eval mode, where a hook may have woken some, as for Monte Carlo dropout.
        self._evaluating: list[str] | None = None
        self._at_start: list[Entry] = []
        # What the last run's hooks have written to buffers, which the engine takes back.
        self.buffers: dict[str, torch.Tensor] = {}
        # Notes what hooks set in layers, for a checkpoint.
        self.watching: Callable[[], Any] = contextlib.nullcontext

    def begin(self) -> None:
        with self._in_hooks("start"):
            asleep = in_eval_mode(self._module)
            self._trainer.call("on_validation_model_eval")
            self._trainer.call("on_validation_start")
            self._trainer.call("on_validation_epoch_start")
            now = in_eval_mode(self._module)
        self._evaluating, self._at_start = None if now == asleep else now, self._logged()

    def set_modes(self) -> None:
        if self._evaluating is not None:
            set_modes(self._module, self._evaluating)

    def end(self, records: list[Record], metrics: Metrics) -> dict[str, float]:
        trainer, module = self._trainer, self._module
        of_steps, of_hooks = Tally("epoch"), Tally("epoch").add(self._at_start)
        before = {name: (buffer, buffer._version) for name, buffer in module.named_buffers()}
        try:
            with self._in_hooks("epoch end"):
                for record in records:
                    record.apply(module, metrics)
                    of_steps.add(record.entries)
                values = of_steps.values(module)
                returned = values.pop(RETURNED, None)
                trainer.note(with_bare_names(values, "epoch"))
                trainer.call("on_validation_epoch_end")
                values |= of_hooks.add(self._logged()).values(module)
                trainer.note(values := with_bare_names(values, "epoch"))
        finally:  # the rehearsal goes on after a sample that could not be scored
            of_steps.reset(module)
            of_hooks.reset(module)
            self._logged()
            self.leave()
        self.buffers = {
            name: buffer.clone()
            for name, buffer in module.named_buffers()
            if name in before
            and (before[name][0] is not buffer or before[name][1] != buffer._version)
        }
        if "examples" in values:  # the engine's own
            values["module/examples"] = values.pop("examples")
        loss = _loss_among(values, returned)
        return values if loss is None else {"loss": loss, **values}

    def leave(self) -> None:
        """The module may have swapped other weights in at the start."""
        with self._in_hooks("end"):
            self._trainer.call("on_validation_end")

    def _logged(self) -> list[Entry]:
        return self._trainer._results.take()

    @contextlib.contextmanager
    def _in_hooks(self, place: str) -> Iterator[None]:
        module, evaluating = self._module, in_eval_mode(self._module)
        self._trainer.stage = "validate"
        module.eval()
        reseed(derive(0, f"validation {place}"), module.device)  # alike on all ranks, and in `eval`
        is_trial = self._trainer.rehearses
        try:
            with torch.no_grad(), _settings_kept(self._trainer) if is_trial else self.watching():
                yield
        finally:
            set_modes(module, evaluating)


@contextlib.contextmanager
def _settings_kept(trainer: Trainer) -> Iterator[None]:
    """The rehearsal puts back neither the optimizer's rates nor what is frozen."""
    groups = [(group, dict(group)) for each in trainer.optimizers for group in each.param_groups]
    trained = [(each, each.requires_grad) for each in trainer.lightning_module.parameters()]
    try:
        yield
    finally:
        for group, before in groups:
            group.update(before)
        for each, was_trained in trained:
            each.requires_grad_(was_trained)


def returned_loss(output: Any, entries: list[Entry]) -> list[Entry]:
    """A bare number may as well be an accuracy, so it counts only where nothing is logged."""
    if isinstance(output, Mapping):
        output = output.get("loss", output.get("val_loss"))
    elif entries:
        return []
    if not (torch.is_tensor(output) and output.numel() == 1):
        return []
    return [Entry(RETURNED, output.detach(), None, False, True, "mean")]


def _loss_among(values: Mapping[str, float], returned: float | None) -> float | None:
    """Choose what the default `eval.metric` means: `val_loss` before `val_kl_loss`."""
    words = {
        name: set(re.split(r"[\W_]+", name.partition("/dataloader_idx_")[0].lower()))
        for name in values
    }
    losses = [name for name in values if "loss" in words[name]]
    if whole := [name for name in losses if words[name] - _BESIDE_LOSS == {"loss"}]:
        return values[whole[0]]
    return values[losses[0]] if losses and returned is None else returned
