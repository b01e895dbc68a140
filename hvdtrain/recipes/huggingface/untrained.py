"""`model.from_config`: a model with new weights, shaped like a named one."""

from collections.abc import Mapping
from typing import Any

import torch

from hvdtrain import UsageError
from hvdtrain.errors import is_out_of_memory
from hvdtrain.recipes.huggingface import library
from hvdtrain.text import suggestion

_MOST_PADDING = 1024


def new_model(
    name: str,
    kind: str,
    options: Mapping[str, Any],
    changes: Any,
    ids: int | None,
    fitted: Mapping[str, Any],
) -> Any:
    """Return an untrained model with the config of `name`.

    `ids` is the tokenizer's number of those, and `fitted` has the settings that follow the data.
    """
    if not isinstance(changes := {} if changes is True else changes, Mapping):
        raise UsageError(
            f"model.from_config is {changes!r}, but must be true, false, or changes to the config, "
            "as in model.from_config.num_hidden_layers=4."
        )
    hub, loader = library.hub_options(options), library.model_class(kind)
    config = library.pretrained(library.transformers().AutoConfig, name, **hub)
    for key in (key for key in changes if not hasattr(config, key)):
        hint = suggestion(key, config.to_dict()) or f" Remove it with ~model.from_config.{key}."
        raise UsageError(f"model.from_config.{key} is not in the config of {name}.{hint}")
    if ids and changes.get("vocab_size", ids) < ids:
        raise UsageError(
            f"model.from_config.vocab_size is {changes['vocab_size']}, but must be at least the "
            f"tokenizer's {ids}."
        )
    # A vocabulary is often padded to a round number.
    is_own = not ids or 0 <= getattr(config, "vocab_size", ids) - ids < _MOST_PADDING
    values = {config.attribute_map.get(key, key): value for key, value in changes.items()}
    values = values if is_own else {"vocab_size": ids, **values}
    settings = {"dtype": torch.float32, **{k: v for k, v in options.items() if k not in hub}}
    try:
        config = _changed(config, {**fitted, **values})
        if not hasattr(loader, "from_config"):
            return loader._from_config(config, **settings)
        return loader.from_config(
            config, trust_remote_code=hub.get("trust_remote_code", False), **settings
        )
    except Exception as error:  # a config's validators raise classes of their own
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f"{name}'s architecture cannot be built with the settings in model.from_config: {cause}"
        ) from error


def _changed(config: Any, values: dict[str, Any]) -> Any:
    """Build it anew, so that what follows from a changed value is derived again."""
    old = config.to_dict()
    if "num_hidden_layers" in values:
        old.pop("layer_types", None)
    is_derived = old.get("head_dim") == old.get("hidden_size", 0) // (
        old.get("num_attention_heads") or 1
    )
    if is_derived and values.keys() & {"hidden_size", "num_attention_heads"}:
        del old["head_dim"]
    new = type(config).from_dict(old | values)
    heads, shared = (getattr(new, f"num_{key}_heads", None) for key in ("attention", "key_value"))
    if isinstance(heads, int) and isinstance(shared, int) and heads % shared:
        raise ValueError(
            f"its {heads} attention heads are not a multiple of num_key_value_heads={shared}"
        )
    return new
