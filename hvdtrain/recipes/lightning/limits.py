"""What a module's code asks for that the engine cannot do, as far as shows without running it."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from hvdtrain.errors import UsageError
from hvdtrain.recipes.lightning.inspection import attribute_reads, base_class, overrides
from hvdtrain.recipes.lightning.optimizers import USE_PHASES
from hvdtrain.recipes.lightning.trainer import NO_LOGGER, OF_A_RUN, Trainer, lacking
from hvdtrain.text import some

_NEVER_CALLED = {
    ("optimizer_step",): "For a warm-up, return a scheduler with interval='step'",
    ("configure_gradient_clipping",): "Set optim.clip_norm or optim.clip_value",
    ("on_before_optimizer_step", "on_after_backward"): (
        "Every step logs its grad_norm, and optim.clip_norm, optim.clip_value and "
        "optim.skip_norm act on the gradient"
    ),
    ("backward", "on_before_backward", "optimizer_zero_grad", "on_validation_model_zero_grad"): (
        "hvdtrain runs backward and clears the gradients; move other work to training_step"
    ),
    ("on_validation_model_train",): "Each layer goes back to its mode after an evaluation",
    ("configure_sharded_model",): "Name it configure_model",
    ("training_epoch_end", "validation_epoch_end", "training_step_end", "validation_step_end"): (
        "Lightning 2 does not either: collect outputs in a list, and use the on_*_epoch_end hooks"
    ),
}
_CALLBACKS = {
    "EarlyStopping": "eval.patience",
    "ModelCheckpoint": "eval.metric and checkpoint.keep_best",
    "LearningRateMonitor": "the lr in metrics.jsonl",
    "StochasticWeightAveraging": "train.ema_decay",
}


def require_trainable(module: Any) -> None:
    name = type(module).__name__
    if not base_class(module, "LightningModule"):
        raise UsageError(
            f"model.module is a {name}, not a LightningModule. For a plain nn.Module, use "
            "model=supervised."
        )
    if not overrides(module, "training_step"):
        raise UsageError(f"{name} has no training_step. Give it one.")
    if not module.automatic_optimization:
        raise UsageError(
            f"{name} optimizes manually, but hvdtrain runs backward and steps the optimizer "
            f"itself. {USE_PHASES}"
        )
    arguments = inspect.signature(module.training_step).parameters
    if "optimizer_idx" in arguments:
        raise UsageError(f"{name}.training_step takes an optimizer_idx. {USE_PHASES}")
    if "dataloader_iter" in arguments:
        raise UsageError(
            f"{name}.training_step takes a dataloader_iter, but hvdtrain makes the batches. Let it "
            "take (batch, batch_idx)."
        )


def unhonoured(trainer: Trainer, config: Mapping[str, Any]) -> Iterator[str]:
    module = trainer.lightning_module
    name = type(module).__name__
    for methods, remedy in _NEVER_CALLED.items():
        if written := [method for method in methods if overrides(module, method)]:
            yield f"hvdtrain never calls {name}.{some(written)}. {remedy}."
    callbacks = trainer.call("configure_callbacks") or []
    for callback in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
        kind = type(callback).__name__
        remedy = _CALLBACKS.get(kind, "a hvdtrain.Hook")
        yield f"{name}.configure_callbacks returns {kind}, which is never called. Use {remedy}."
    for method, owner, attribute in attribute_reads(module):
        if method.startswith(("test_", "on_test_")):
            continue
        if (owner, attribute) in (("self", "logger"), ("self", "loggers"), ("trainer", "logger")):
            trainer.findings.warn(NO_LOGGER)
        is_known = attribute in (*OF_A_RUN, *vars(trainer)) or hasattr(Trainer, attribute)
        if owner == "trainer" and not is_known:
            yield f"{lacking(attribute)} {name}.{method} will fail where it reads that."
    yield from _of_validation(module, config["data"].get("val"))


def _of_validation(module: Any, val: Mapping[str, Any] | None) -> Iterator[str]:
    name = type(module).__name__
    if val and not overrides(module, "validation_step"):
        yield (
            f"{name} has no validation_step, so data.val gets the loss of training_step, in eval "
            "mode. To skip that, set data.val=null."
        )
    elif not val and overrides(module, "validation_step"):
        yield f"{name}.validation_step is never called, since there is no data.val. Add one."
    is_named = val and "_target_" not in val and len(val) > 1
    if is_named and "dataloader_idx" in inspect.signature(module.validation_step).parameters:
        yield (
            "Each named set in data.val is a validation run of its own, with dataloader_idx=0. "
            "To number them, return them from a val_dataloader, under data=lightning."
        )
