"""Call a module's training hooks and schedulers on every rank, in Lightning's order."""

import logging
from typing import Any

import torch

from hvdtrain.errors import UsageError
from hvdtrain.hook import Hook, Run
from hvdtrain.recipes.lightning.attributes import SavedAttributes, watching_data
from hvdtrain.recipes.lightning.inspection import overrides, reads_argument
from hvdtrain.recipes.lightning.logs import Entry, Tally, with_bare_names
from hvdtrain.recipes.lightning.metrics import Metrics
from hvdtrain.recipes.lightning.microbatch import Record
from hvdtrain.recipes.lightning.optimizers import Schedulers
from hvdtrain.recipes.lightning.trainer import Trainer
from hvdtrain.recipes.lightning.validation import Validation
from hvdtrain.seeding import derive, reseed
from hvdtrain.text import some

log = logging.getLogger(__name__)


class Fitting(Hook):
    """An epoch ends after its evaluation, as in Lightning, so a checkpoint may fall in between."""

    def __init__(self, trainer: Trainer, validation: Validation, config: dict[str, Any]) -> None:
        self._trainer, self._module, self._config = trainer, trainer.lightning_module, config
        self._validation, self._schedulers = validation, Schedulers(trainer)
        self._has_own_optimizer = bool(trainer.optimizers)
        self.metrics = Metrics(self._module, trainer.findings)
        self._attributes = SavedAttributes(self._module)
        self._epoch = Tally("epoch")
        # The epoch is "due" to start, "open", or "ending": its steps are over.
        self._place: dict[str, Any] = {"epoch": "due", "steps": 0}
        self._records: list[Record] = []
        # For the next line of metrics: the last step's values, and all that hooks have logged.
        self._of_step: dict[str, float] = {}
        self._waiting: dict[str, float] = {}
        self._saved: dict[str, Any] | None = None

    def on_start(self, run: Run) -> None:
        trainer, saved = self._trainer, self._saved
        trainer.has_folder = run.folder is not None
        trainer.default_root_dir = trainer.log_dir = str(
            run.folder or self._config["run"]["dir"] or "."
        )
        trainer.global_step = run.step
        trainer.current_epoch = saved["current_epoch"] if saved else run.epoch
        if run.optimizer and not trainer.optimizers:
            trainer.optimizers.append(run.optimizer)
        self._start_job(is_resumed=saved is not None)
        self.metrics = Metrics(self._module, trainer.findings)
        self._attributes = SavedAttributes(self._module)
        self._validation.watching = self._attributes.watching_layers
        trainer.rehearses = not self._is_over(run)
        if saved:
            self._restore(saved)
        self._start_epoch(run)

    def join(self, records: list[Record], ends_epoch: bool) -> None:
        """Take in the microbatches of the step that has just been made, from all ranks."""
        step, self._records = Tally("step"), records
        for record in records:
            record.apply(self._module, self.metrics)
            step.add(record.entries)
            self._epoch.add(record.entries)
        self._of_step = step.values(self._module)
        self._trainer.note(with_bare_names(self._of_step, "step"))
        if ends_epoch:
            self._waiting |= self._epoch.values(self._module)

    def figures(self) -> dict[str, float]:
        figures, self._waiting = {**self._waiting, **self._of_step}, {}
        return figures

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        trainer, place = self._trainer, self._place
        trainer.rehearses = False
        if place["epoch"] == "ending":  # `hvdtrain check` leaves out the evaluations
            self._end_epoch(run)
        trainer.global_step, place["steps"] = run.step, place["steps"] + 1
        ends_epoch = run.epoch > trainer.current_epoch
        self._call("on_before_zero_grad", run.optimizer)
        self._schedulers.step("step", place["steps"], plateau=False)
        if ends_epoch:
            self._schedulers.step("epoch", run.epoch, plateau=False)
        for record in self._records:
            if "batch_end" in record.tensors:
                self._call("on_train_batch_end", *record.tensors["batch_end"])
                if not any(reads_argument(self._module.on_train_batch_end, n) for n in (0, 1)):
                    break  # so it is about the step, as a teacher's update is
        self._records = []
        place["epoch"] = "ending" if ends_epoch else "open"
        place["awaits_scores"] = self._will_evaluate(run, ends_epoch)
        if not place["awaits_scores"]:
            self._after_validation(run)
        if trainer.should_stop:
            run.stop()

    def on_evaluation(self, run: Run, scores: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, value in self._validation.buffers.items():
                self._module.get_buffer(name).copy_(value)
        self._trainer.stage = "train"
        # Of several named sets, a bare name means the first.
        if (val := self._config["data"]["val"]) and "_target_" not in val:
            first = f"{next(name for name in val if val[name])}/"
            self._trainer.note(scores | {k.removeprefix(first): v for k, v in scores.items()})
        if self._place.pop("awaits_scores", False):
            self._after_validation(run)
        if self._trainer.should_stop:
            run.stop()

    def on_end(self, run: Run, summary: dict[str, Any]) -> None:
        if summary["status"] != "finished":
            return
        versions = [parameter._version for parameter in self._module.parameters()]
        if self._place["steps"]:  # an early stop comes after the next epoch has started
            self._close_epoch()
        self._call("on_train_end")
        self._call("on_fit_end")
        if versions != [parameter._version for parameter in self._module.parameters()]:
            log.warning(
                f"{type(self._module).__name__} has changed its weights after the last checkpoint, "
                "so that change is not saved. Make it in on_train_epoch_end, and train for a whole "
                "number of epochs."
            )
        if datamodule := self._trainer.datamodule:
            datamodule.teardown(stage="fit")
        self._call("teardown", "fit")

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        attributes, lost = self._attributes.state_dict()
        if lost:
            trainer.findings.warn(
                f"A checkpoint cannot hold what is in self.{some(lost)}, so a resume starts "
                "without it. Append tensors, numbers and text, or lists and dicts of those."
            )
        return {
            "place": dict(self._place),
            "current_epoch": trainer.current_epoch,
            "schedulers": self._schedulers.state_dict() if self._has_own_optimizer else None,
            "waiting": dict(self._waiting),
            "epoch_values": dict(self._epoch.state),
            "callback_metrics": {name: float(v) for name, v in trainer.callback_metrics.items()},
            "metrics": self.metrics.state_dict(),
            "attributes": attributes,
            "checkpoint": self._users_entries(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _restore(self, saved: dict[str, Any]) -> None:
        self._place, self._epoch.state, self._saved = saved["place"], saved["epoch_values"], None
        self._waiting = saved["waiting"]
        if saved["schedulers"] and self._has_own_optimizer:
            self._schedulers.load_state_dict(saved["schedulers"])
        self._trainer.note(saved["callback_metrics"])
        self.metrics.load_state_dict(saved["metrics"])
        self._attributes.load_state_dict(saved["attributes"])
        if overrides(self._module, "on_load_checkpoint"):
            self._call("on_load_checkpoint", {**self._checkpoint(), **saved["checkpoint"]})

    def _start_job(self, is_resumed: bool) -> None:
        """These hooks may make what no checkpoint holds, but must not set the weights again."""
        module, hooks = self._module, ("on_fit_start", "on_train_start")
        keeps = is_resumed and any(overrides(module, name) for name in hooks)
        tensors = dict((*module.named_parameters(), *module.named_buffers())) if keeps else {}
        before = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        for name in hooks:
            self._call(name, step=0)
        for name, tensor in tensors.items():
            tensor.detach().copy_(before[name])

    def _will_evaluate(self, run: Run, ends_epoch: bool) -> bool:
        every = self._config["eval"]["every_steps"]
        is_due = run.step % every == 0 if every else ends_epoch
        return bool(self._config["data"].get("val")) and (is_due or self._is_over(run))

    def _is_over(self, run: Run) -> bool:
        train = self._config["train"]
        is_done = (
            run.step >= train["max_steps"] if train["max_steps"] else run.epoch >= train["epochs"]
        )
        return is_done or self._trainer.should_stop

    def _after_validation(self, run: Run) -> None:
        self._schedulers.step("step", self._place["steps"], plateau=True)
        if self._place["epoch"] == "ending":
            self._end_epoch(run)

    def _end_epoch(self, run: Run) -> None:
        self._close_epoch()
        following = self._trainer.current_epoch + 1
        self._schedulers.step("epoch", following, plateau=True)
        self._trainer.current_epoch, self._place = following, {"epoch": "due", "steps": 0}
        self._start_epoch(run)

    def _close_epoch(self) -> None:
        trainer, module = self._trainer, self._module
        values, of_steps, self._epoch = self._epoch.values(module), self._epoch, Tally("epoch")
        trainer.note(with_bare_names(values, "epoch"))
        self._call_at_edge("on_train_epoch_end")
        late = self._epoch.values(module)
        trainer.note(late)
        self._waiting |= late
        of_steps.reset(module)
        self._epoch.reset(module)
        if shown := "  ".join(f"{name} {value:.4g}" for name, value in (values | late).items()):
            log.info(f"epoch {trainer.current_epoch + 1:,}  {shown}")

    def _start_epoch(self, run: Run) -> None:
        if self._place["epoch"] == "due" and not self._is_over(run):
            self._place["epoch"] = "open"
            self._call_at_edge("on_train_epoch_start")

    def _call_at_edge(self, method: str) -> None:
        """Between epochs, a module may set things in its datasets."""
        trainer = self._trainer
        if not overrides(self._module, method):
            return
        owners = [self._module, trainer.datamodule, trainer.train_dataloader]
        with watching_data(owners) as changed:
            self._call(method)
        if changed:
            trainer.findings.warn(
                f"{method} changes {some(dict.fromkeys(changed))}, but examples are read ahead or "
                "from a copy, so the change takes effect late or never. Give the dataset a "
                "set_epoch(epoch), and name it in data.train._target_ in place of data=lightning."
            )

    def _call(self, method: str, *arguments: Any, step: int | None = None) -> None:
        trainer = self._trainer
        if not overrides(self._module, method):
            return
        # By the method, since a resume may reach it from another of the engine's events.
        seed = derive(self._config["seed"], method, trainer.global_step if step is None else step)
        reseed(seed, self._module.device)
        trainer.stage = "train"
        sizes = self._schedulers.group_sizes()
        with self._attributes.watching_layers():
            trainer.call(method, *arguments)
        if self._schedulers.group_sizes() != sizes:
            raise UsageError(
                f"{method} adds to the optimizer, or replaces it. Give it all the parameters in "
                "configure_optimizers, frozen ones too, and unfreeze those later."
            )
        self._note(trainer._results.take())

    def _note(self, entries: list[Entry]) -> None:
        self._epoch.add(entries)
        values = Tally("step").add(entries).values(self._module)
        self._trainer.note(with_bare_names(values, "step"))
        self._waiting |= values

    def _checkpoint(self) -> dict[str, Any]:
        trainer, weights = self._trainer, self._module.state_dict()
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "state_dict": weights,
        }

    def _users_entries(self) -> dict[str, Any]:
        if not overrides(self._module, "on_save_checkpoint"):
            return {}
        checkpoint = self._checkpoint()
        given, names = set(checkpoint), set(checkpoint["state_dict"])
        self._trainer.call("on_save_checkpoint", checkpoint)
        if set(checkpoint.get("state_dict", ())) != names:
            self._trainer.findings.warn(
                "on_save_checkpoint changes the state_dict, but a checkpoint has all the weights "
                "under their own names. Change them after hvdtrain export."
            )
        return {key: value for key, value in checkpoint.items() if key not in given}
