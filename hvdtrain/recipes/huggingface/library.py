"""Import transformers late, and load from it with errors that name the key."""

from typing import Any

from hvdtrain import UsageError
from hvdtrain.recipes.extras import optional
from hvdtrain.text import suggestion

KINDS = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classification": "AutoModelForSequenceClassification",
}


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


def pretrained(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, **{"trust_remote_code": False, **options})
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{loader.__name__} cannot load {name}: {str(error).strip().splitlines()[0]}\n"
            "Give a model's name on the hub, or a folder that every host has."
        ) from error


def load_tokenizer(name: str) -> Any:
    tokenizer = pretrained(transformers().AutoTokenizer, name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
