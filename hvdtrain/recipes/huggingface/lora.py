"""A LoRA adapter, put into a model by peft."""

import contextlib
import dataclasses
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from hvdtrain import UsageError
from hvdtrain.recipes.extras import optional
from hvdtrain.recipes.huggingface.origin import Origin
from hvdtrain.recipes.settings import (
    check_choice,
    check_count,
    check_fraction,
    check_number,
    check_section,
    check_switch,
)
from hvdtrain.text import some, suggestion

log = logging.getLogger(__name__)

_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
_OTHER_NAMES = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
# peft's own errors for these name no key, or come only in the forward pass.
_CHECKS: dict[str, Callable[[str, Any], None]] = {
    "r": check_count,
    "lora_alpha": check_number,
    "lora_dropout": check_fraction,
    "bias": lambda key, value: check_choice(key, value, ("none", "all", "lora_only")),
    "use_rslora": check_switch,
    "use_dora": check_switch,
}


class Adapter:
    """`settings` are those of `peft.LoraConfig`. The model is changed in place."""

    def __init__(self, model: Any, settings: Mapping[str, Any] | bool, origin: Origin) -> None:
        peft = optional("peft", "language")
        settings = _checked(peft, {} if settings is True else settings, model)
        kind = next(
            (task for end, task in _TASKS.items() if type(model).__name__.endswith(end)), None
        )
        kind = kind or ("SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else None)
        self._is_resized = hasattr(model, "_pretrained_rows")
        tables = (
            (model.get_input_embeddings(), model.get_output_embeddings())
            if self._is_resized
            else ()
        )
        # A new head has nothing to adapt, so it is trained whole.
        layers = (name.rpartition(".")[0] for name in origin.new_parameters(model))
        new = [name for name in layers if name and model.get_submodule(name) not in tables]
        whole = list(dict.fromkeys([*(settings.get("modules_to_save") or ()), *new]))
        if self._is_resized and not (whole or settings.get("trainable_token_indices")):
            log.warning(
                "The new tokens' embeddings are frozen. To train them, list them in "
                "model.lora.trainable_token_indices."
            )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*fan_in_fan_out")  # which peft then corrects
                usual = {"task_type": kind, "revision": origin.revision}
                config = peft.LoraConfig(**usual | settings | {"modules_to_save": whole or None})
                self._peft = peft.get_peft_model(model, config)
        except (ValueError, TypeError, IndexError) as error:
            raise UsageError(f"model.lora does not fit {origin.name}: {error}") from error
        if os.path.isdir(origin.name):
            config.base_model_name_or_path = os.path.abspath(origin.name)
        # Starts such as PiSSA take a part out of the base's weights.
        self.keeps_base = config.init_lora_weights in (True, False, "gaussian", "orthogonal")
        self.leaves_base_alone = self.keeps_base and config.bias == "none"
        # The same weights mean something else under other values of these.
        scaling = ("lora_alpha", "use_rslora", "alpha_pattern")
        self.scaling = {f"model.lora.{name}": getattr(config, name) for name in scaling}
        self._layers = [layer for layer in model.modules() if hasattr(layer, "_disable_adapters")]
        model.train()  # or layers that are all frozen would lose their dropout

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """peft's own switch also freezes the adapter, which sharding would take for good."""
        try:
            for layer in self._layers:
                layer._disable_adapters = True
            yield
        finally:
            for layer in self._layers:
                layer._disable_adapters = False

    def save(self, folder: Path) -> None:
        self._peft.save_pretrained(folder, save_embedding_layers=self._is_resized)
        (folder / "README.md").unlink(missing_ok=True)  # a model card with nothing filled in

    def merge(self) -> None:
        """In fp32, since 16 bits would round much of what was learnt away."""
        model = self._peft.float().get_base_model()
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        is_adapted = any(hasattr(each, "lora_A") for each in tables)
        if is_adapted and tables[1] is not None and tables[0].weight is tables[1].weight:
            # Or one layer's adapter would be added to both.
            head = getattr(tables[1], "base_layer", tables[1])
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
            model.config.tie_word_embeddings = False
        self._peft.merge_and_unload(safe_merge=True)


def _checked(peft: Any, settings: Any, model: Any) -> dict[str, Any]:
    check_section("model.lora", settings, "r=16")
    # Activated LoRA works only inside peft's own wrapper of the model.
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)} - {
        "alora_invocation_tokens"
    }
    for name in settings.keys() - known:
        hint = suggestion(_OTHER_NAMES.get(name) or str(name), known) or " Remove it."
        raise UsageError(f"model.lora.{name} is not a setting of peft's LoraConfig.{hint}")
    settings = dict(settings)
    for name in filter(settings.__contains__, _CHECKS):
        _CHECKS[name](f"model.lora.{name}", settings[name])
    if isinstance(settings.get("modules_to_save"), str):
        settings["modules_to_save"] = [settings["modules_to_save"]]
    layers = [f".{name}" for name, _ in model.named_modules()]
    # peft complains only if none of the targets matches.
    for key in ("target_modules", "modules_to_save"):
        names = settings[key] if isinstance(settings.get(key), list) else ()
        if absent := [n for n in names if not any(each.endswith(f".{n}") for each in layers)]:
            kinds = dict.fromkeys(
                name.split(".")[-2] for name, _ in model.named_parameters() if "." in name
            )
            raise UsageError(
                f"model.lora.{key} names {some(absent)}, which the model does not have. Its layers "
                f"are {some(kinds, 16)}."
            )
    return settings
