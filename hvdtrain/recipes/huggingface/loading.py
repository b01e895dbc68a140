"""Load a pretrained model, fitted to the data that it will see."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface import heads, library, tokens
from hvdtrain.recipes.huggingface.origin import Origin
from hvdtrain.text import plural

_ONE_CLASS = "single_label_classification"


@contextlib.contextmanager
def held_remarks() -> Iterator[list[tuple[int, str]]]:
    """Collect what would be logged about fitting a model to its data, as levels and texts."""
    remarks: list[tuple[int, str]] = []

    def hold(record: logging.LogRecord) -> bool:
        remarks.append((record.levelno, record.getMessage()))
        return False

    with contextlib.ExitStack() as stack:
        for log in (heads.log, tokens.log):
            log.addFilter(hold)
            stack.callback(log.removeFilter, hold)
        yield remarks


def load_model(
    origin: Origin,
    kind: str,
    options: Mapping[str, Any],
    classes: Sequence[str] | None,
    text: Mapping[str, Any],
) -> Any:
    """`classes` name a classifier's outputs, and `text` is the `text_data` of `data=text`."""
    # Half-precision weights would lose small updates; train.precision is for speed.
    settings: dict[str, Any] = {"dtype": torch.float32, "use_safetensors": True}
    if options.get("use_kernels"):
        os.environ["USE_HUB_KERNELS"] = "YES"  # the engine turns them off
    else:
        settings["use_kernels"] = False  # on a GPU it would fetch code from the hub
    name, loader = origin.name, library.model_class(kind)
    if text.get("kind") == "regression" and kind.endswith("SequenceClassification"):
        kind = "regression"

    def load(**head: Any) -> Any:
        return origin.load(loader, **{**settings, **head, **options})

    if kind != "regression" and not (classes and "classification" in kind.lower()):
        return load()
    config = library.if_present("AutoConfig", name, **library.hub_options(options))
    trained = config is not None and heads.is_trained(config)
    outputs = len(classes) if classes and kind != "regression" else 1
    if options.get("num_labels", outputs) != outputs:
        raise UsageError(
            f"model.options.num_labels is {options['num_labels']}, but the data needs "
            f"{plural(outputs, 'output')}. Remove it; data.train.classes lists the classes, and "
            "model.kind=regression learns scores."
        )
    options = {key: value for key, value in options.items() if key != "num_labels"}
    if not classes or kind == "regression":
        model = load() if trained else load(**heads.naming(["LABEL_0"]))
        heads.refit_to_score(model, name)
        return model
    numbered = text.get("classes") or classes
    heads.check_order(classes, numbered, "model.classes")
    if named := options.get("id2label"):
        classes = [str(named[number]) for number in sorted(named, key=int)]
        heads.check_order(classes, numbered, "model.options.id2label")
        options = {**options, **heads.naming(classes)}
        return load()
    if given := options.get("label2id"):
        heads.check_order(sorted(given, key=given.get), numbered, "model.options.label2id")
    if not trained:
        return load(**heads.naming(classes))
    heads.refit(model := load(), classes, numbered, name)
    return model


def check_data(model: Any, name: str, kind: str, text: Mapping[str, Any]) -> None:
    """Refuse a model that would take the labels of `data=text` for something else."""
    read_as = text.get("kind")
    suited = [each for each, loader in library.KINDS.items() if kind in (each, loader)]
    # A class that is named by itself is judged by whether it takes one label for an example.
    one_label = type(model).__name__.endswith(("SequenceClassification", "SentencePrediction"))
    fits = (
        read_as in suited if suited else one_label == (read_as in ("classification", "regression"))
    )
    if read_as and not fits:
        raise UsageError(
            f"model.kind is {kind}, but data.train.kind is {read_as}, so the model would "
            "learn from the wrong labels. Set only model.kind, which the data then follows."
        )
    if "causal_lm" in (read_as, *suited) and _sees_ahead(model, read_as == "causal_lm"):
        raise UsageError(
            f"{name} is an encoder: as a causal_lm it would see the tokens that it is to predict. "
            "Set model.kind=masked_lm or classification, or choose a decoder."
        )
    problem = getattr(model.config, "problem_type", None)
    if read_as == "classification" and problem not in (None, _ONE_CLASS):
        raise UsageError(
            f"{name} has problem_type={problem}, but data=text gives each example one class. Set "
            f"model.options.problem_type={_ONE_CLASS}, or bring a dataset of your own."
        )


def _sees_ahead(model: Any, on_plain_text: bool) -> bool:
    """BERT and its like have a causal class, whose attention is still two-sided by default."""
    config = model.config
    if config.model_type in ("xlnet", "xlm", "flaubert"):  # a collator may mask for these
        return on_plain_text and not getattr(config, "causal", False)
    two_sided = any(getattr(layer, "is_decoder", None) is False for layer in model.modules())
    return two_sided and getattr(config, "is_decoder", None) is False
