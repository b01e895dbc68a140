"""A task round a LightningModule."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdtrain.adapter import Adapter
from hvdtrain.data.transfer import leaves
from hvdtrain.errors import UsageError
from hvdtrain.hook import Hook
from hvdtrain.modes import in_eval_mode, set_modes
from hvdtrain.recipes.lightning import limits
from hvdtrain.recipes.lightning.data import LoaderBatches, Loaders, prepare_in_turn
from hvdtrain.recipes.lightning.fitting import Fitting
from hvdtrain.recipes.lightning.inspection import overrides, reads_argument
from hvdtrain.recipes.lightning.logs import Entry, batch_size, first_length
from hvdtrain.recipes.lightning.metrics import Metrics
from hvdtrain.recipes.lightning.microbatch import Record, recording
from hvdtrain.recipes.lightning.optimizers import configure
from hvdtrain.recipes.lightning.trainer import Trainer
from hvdtrain.recipes.lightning.validation import Validation, returned_loss
from hvdtrain.recipes.wrapper import Wrapper
from hvdtrain.seeding import reseed

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}


class Lightning(Wrapper, Adapter):
    """`lightning_data` is not for configs: it is the metadata of `LightningData`."""

    module: Any

    def __init__(self, module: Any, lightning_data: Mapping[str, Any] | None = None) -> None:
        limits.require_trainable(module)
        super().__init__(module, freeze=(), groups=())
        self._data = lightning_data
        self._opened: Loaders | None = None
        self._trainer = module.trainer = trainer = Trainer(module, self._loaders)
        self._set_up()
        self._evaluating = in_eval_mode(module)
        self._validation, self._own_metrics = Validation(trainer), Metrics(module, trainer.findings)
        self._fitting: Fitting | None = None
        self._records: list[tuple[int, Record]] = []
        # The rehearsal puts back the dicts that it finds here, but not the objects that own them.
        self._rewound = [vars(trainer)]
        self._has_predicted = False

    def attach(self, config: dict[str, Any], steps: int, steps_per_epoch: int) -> Optimizer | None:
        trainer, train, self._config = self._trainer, config["train"], config
        set_modes(self.module, self._evaluating)  # Lightning trains each layer in the mode it has
        # So that len(loader) / accumulate_grad_batches is an epoch's steps, on any ranks.
        batches = len(trainer.train_dataloader or ()) or steps_per_epoch
        vars(trainer).update(
            max_epochs=-(-steps // steps_per_epoch) if train["max_steps"] else train["epochs"],
            max_steps=train["max_steps"] or -1,
            estimated_stepping_batches=steps,
            num_training_batches=max(batches, steps_per_epoch),
            accumulate_grad_batches=-(-batches // steps_per_epoch),
            gradient_clip_val=config["optim"]["clip_norm"] or config["optim"]["clip_value"],
            log_every_n_steps=config["log"]["every_steps"],
            precision=_PRECISIONS.get(train["precision"], "32-true"),
        )
        optimizer = configure(trainer, steps)
        self._rewound += [vars(each.scheduler) for each in trainer.lr_scheduler_configs]
        self._fitting = Fitting(trainer, self._validation, config)
        return optimizer

    def hook(self) -> Hook:
        assert self._fitting
        return self._fitting

    def unhonoured(self) -> Iterator[str]:
        self._trainer.rehearses = False
        yield from limits.unhonoured(self._trainer, self._config)
        if loaders := self._loaders():
            yield from loaders.differences(self._config["batch"])
        elif overrides(self.module, "train_dataloader"):
            name = type(self.module).__name__
            yield f"{name}.train_dataloader is never called. To use it, add data=lightning."
        yield from self._trainer.findings.listed()

    def compile_step(self, compiled: Callable[[Any], Any]) -> None:
        self._trainer.compile_step(compiled)

    def loss(self, batch: Any) -> tuple[Tensor, float | Tensor]:
        trainer, index = self._trainer, self.batch_index
        with recording(trainer, self._metrics(), "training_step") as capture:
            batch = self._transferred(batch, 0)
            if trainer.call("on_train_batch_start", batch, index) == -1:
                trainer.findings.refuse(
                    "on_train_batch_start returns -1, but an epoch cannot end early. Shorten the "
                    "dataset, or set train.max_steps."
                )
            output = trainer.call("training_step", batch, index)
        loss, size = self._loss_in(output), self._size(batch, capture.entries, "training_step")
        if overrides(self.module, "on_train_batch_end"):
            # It runs on every rank, so only what it reads is sent there.
            given = {"loss": output} if torch.is_tensor(output) else output or {}, batch
            hook = self.module.on_train_batch_end
            read = [each if reads_argument(hook, n) else None for n, each in enumerate(given)]
            capture.tensors["batch_end"] = (*read, index)
        if self._fitting:
            self._records.append((index, Record(_weighted(capture.entries, size), capture.tensors)))
        if loss is None:
            return torch.zeros((), device=self.module.device), 0
        # In half precision the product would be rounded, or overflow.
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * size, size

    def take_notes(self) -> list[tuple[int, Any]]:
        records, self._records = self._records, []
        return [(index, record.on_host()) for index, record in records]

    def join_notes(self, notes: list[Any], ends_epoch: bool) -> None:
        assert self._fitting
        self._fitting.join(notes, ends_epoch)

    def figures(self) -> dict[str, float]:
        assert self._fitting
        return self._fitting.figures()

    def begin_evaluation(self) -> None:
        self._validation.begin()

    def leave_evaluation(self) -> None:
        self._validation.leave()

    def statistics(self, batch: Any) -> Mapping[str, Any]:
        self._validation.set_modes()
        if not isinstance(batch, LoaderBatches):
            return {"records": [self._validate(batch, self.batch_index, None)]}
        return {"records": [self._validate(own, index, n) for n, index, own in batch.batches]}

    def scores(self, totals: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._validation.end(totals["records"], self._metrics())

    def predict(self, batch: Any) -> Sequence[Any] | Tensor:
        trainer, self._trainer.stage = self._trainer, "predict"
        if not self._has_predicted:
            self._has_predicted = True
            for hook in ("on_predict_model_eval", "on_predict_start", "on_predict_epoch_start"):
                trainer.call(hook)
        several = isinstance(batch, LoaderBatches)
        results: list[Any] = []
        for number, index, own in batch.batches if several else [(0, self.batch_index, batch)]:
            own = self._transferred(own, number)
            trainer.call("on_predict_batch_start", own, index, number)
            if overrides(self.module, "predict_step"):
                output = trainer.call("predict_step", own, index, number)
            else:  # a validation batch has the labels too
                output = self._forward(own[0] if isinstance(own, list | tuple) else own)
            trainer.call("on_predict_batch_end", output, own, index, number)
            results += _by_example(output)
        return results

    def _forward(self, inputs: Any) -> Any:
        try:
            inspect.signature(self.module.forward).bind(inputs)
        except TypeError:
            raise UsageError(
                f"{type(self.module).__name__}.forward does not take a batch as its one argument. "
                "Give the module a predict_step(batch, batch_idx)."
            ) from None
        return self.module(inputs)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """`self.device` follows only the module's own `to`, which a parent's does not call."""
        super()._apply(*arguments, **options)
        if (parameter := next(self.parameters(), None)) is not None:
            self.module.to(parameter.device)
        return self

    def _set_up(self) -> None:
        module, data = self.module, self._data
        has_hooks = overrides(module, "prepare_data") or overrides(module, "setup")
        loaders = self._loaders() if has_hooks else None
        if loaders and type(loaders.owner) is type(module):
            loaders.ready(alone=True)
        else:
            prepare_in_turn(module)
        if data and has_hooks:
            reseed(data["seed"])  # for the same random split as the datasets have
        module.setup(stage="fit")
        self._trainer.call("configure_model")

    def _loaders(self) -> Loaders | None:
        """They are opened late, since an export needs no data unless the module asks for it."""
        if self._data and not self._opened:
            with torch.random.fork_rng(devices=[]):
                self._opened = Loaders.shared(**self._data)
            if self._opened.is_datamodule:
                self._opened.owner.trainer = self._trainer
        return self._opened

    def _metrics(self) -> Metrics:
        return self._fitting.metrics if self._fitting else self._own_metrics

    def _transferred(self, batch: Any, number: int) -> Any:
        """The batch is on the device already. A DataModule's hook wins over the module's."""
        loaders = self._loaders()
        for name in _BATCH_HOOKS:
            arguments = (self.module.device, number) if name.startswith("transfer") else (number,)
            if loaders and loaders.is_datamodule and overrides(loaders.owner, name):
                batch = getattr(self._trainer.datamodule, name)(batch, *arguments)
            elif overrides(self.module, name):
                batch = self._trainer.call(name, batch, *arguments)
        return batch

    def _validate(self, batch: Any, index: int, number: int | None) -> Record:
        trainer, has_step = self._trainer, overrides(self.module, "validation_step")
        trainer._results.suffix = "" if number is None else f"/dataloader_idx_{number}"
        try:
            with recording(trainer, self._metrics(), "validation_step") as capture:
                batch, place = self._transferred(batch, number or 0), (index, number or 0)
                trainer.call("on_validation_batch_start", batch, *place)
                if has_step:
                    output = trainer.call("validation_step", batch, *place)
                else:
                    output = trainer.call("training_step", batch, index)
                trainer.call("on_validation_batch_end", output, batch, *place)
        finally:
            trainer._results.suffix = ""
        size = self._size(batch, capture.entries, "validation_step")
        # A value for each batch has no other place to go than into the set's mean.
        entries = [
            dataclasses.replace(e, on_epoch=True, on_step=e.on_step and e.on_epoch)
            for e in capture.entries
        ]
        if not has_step:
            entries, capture.tensors = [], {**capture.tensors, "lists": [], "metrics": {}}
        entries += [] if number else returned_loss(output, entries)
        return Record(_weighted(entries, first_length(batch) or size), capture.tensors).on_host()

    def _loss_in(self, output: Any) -> Tensor | None:
        loss = output.get("loss", False) if isinstance(output, Mapping) else output
        if loss is None or (torch.is_tensor(loss) and loss.numel() == 1):
            return loss
        self._trainer.findings.refuse(
            f"{type(self.module).__name__}.training_step must return the batch's mean loss as one "
            "tensor, a dict with that under 'loss', or None to leave the batch out."
        )

    def _size(self, batch: Any, entries: list[Entry], method: str) -> int:
        size, findings = batch_size(batch, entries), self._trainer.findings
        if not any(entry.weight for entry in entries):
            lengths = {len(t) for _, t in leaves(batch) if torch.is_tensor(t) and t.dim()}
            if len(lengths) != 1 and not hasattr(batch, "num_graphs"):
                taken = "the first tensor's length" if size else "1"
                findings.warn(
                    f"The batch in {method} does not show its size, so its weight in the mean over "
                    f"batches is {taken}. Log the loss with batch_size=..."
                )
        return size or 1


def _weighted(entries: list[Entry], size: int) -> list[Entry]:
    return [dataclasses.replace(entry, weight=entry.weight or size) for entry in entries]


def _by_example(output: Any) -> list[Any]:
    """Turn a dict or tuple of columns into rows."""
    if isinstance(output, Mapping):
        rows = zip(*map(_by_example, output.values()), strict=True)
        return [dict(zip(output, row, strict=True)) for row in rows]
    if isinstance(output, tuple):
        return [list(row) for row in zip(*map(_by_example, output), strict=True)]
    if not hasattr(output, "__len__") or getattr(output, "ndim", 1) == 0:
        raise UsageError("predict_step must return a result for each example of the batch.")
    return list(output.cpu() if torch.is_tensor(output) else output)
