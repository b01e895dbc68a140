"""Import transformers late, and load from it with errors that name the key."""

from collections.abc import Mapping
from typing import Any

from hvdtrain import UsageError
from hvdtrain.recipes.extras import optional
from hvdtrain.text import suggestion

KINDS = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classification": "AutoModelForSequenceClassification",
    "regression": "AutoModelForSequenceClassification",
    "image_classification": "AutoModelForImageClassification",
}
# The label that a loss leaves out.
IGNORED = -100
# Arguments of `from_pretrained` that choose the files, and so hold for all parts of a model.
_HUB_OPTIONS = (
    *("revision", "subfolder", "token", "cache_dir", "local_files_only", "trust_remote_code"),
)


def transformers() -> Any:
    library = optional("transformers", "transformers")
    # Every rank would draw its own.
    library.utils.logging.disable_progress_bar()
    return library


def model_class(kind: str) -> Any:
    if not hasattr(transformers(), KINDS.get(kind, kind)):
        raise UsageError(
            f"model.kind={kind} is neither one of {', '.join(KINDS)} nor a class of transformers."
            f"{suggestion(kind, KINDS)}"
        )
    return getattr(transformers(), KINDS.get(kind, kind))


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def pretrained(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, **{"trust_remote_code": False, **options})
    except (OSError, ValueError, TypeError, ImportError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        remedy = "Give a model's name on the hub, or a folder that every host has."
        if "Unrecognized configuration class" in cause:
            remedy = f"Set model.kind to the one of {', '.join(KINDS)} that suits it."
        elif "unexpected keyword argument" in cause:
            remedy = "Remove it from model.options."
        elif "mismatch" in cause:
            remedy = (
                "To start those weights afresh, set model.options.ignore_mismatched_sizes=true."
            )
        elif isinstance(error, ImportError):
            cause, remedy = " ".join(str(error).split()), "Install what it names, on every host."
        elif isinstance(error, RuntimeError):
            raise
        raise UsageError(f"{loader.__name__} cannot load {name}: {cause}\n{remedy}") from error


def if_present(loader: str, name: str, **options: Any) -> Any:
    """Return a part that a model's folder may lack, such as its `AutoConfig`, or None."""
    try:
        return pretrained(getattr(transformers(), loader), name, **options)
    except UsageError:
        return None
