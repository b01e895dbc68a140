"""Fit a classifier's last layer to the data's classes, and keep what it has learnt of them."""

import logging
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import torch
from torch import nn

from hvdtrain import UsageError
from hvdtrain.recipes.huggingface.classes import meaning
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)


def class_names(config: Any) -> list[str]:
    return [str(name) for _, name in sorted(config.id2label.items(), key=lambda item: int(item[0]))]


def is_trained(config: Any) -> bool:
    """Was this config saved with a classifier, and not with a model that is yet to become one?"""
    classifies = any("Classification" in name for name in config.architectures or ())
    return classifies or _has_names(class_names(config))


def naming(classes: Sequence[str]) -> dict[str, Any]:
    return {
        "id2label": dict(enumerate(classes)),
        "label2id": {label: number for number, label in enumerate(classes)},
    }


def check_order(names: Sequence[str], numbered: Sequence[str], key: str) -> None:
    """Refuse `names` for a head's outputs that contradict how the data has `numbered` them."""
    mine, theirs = list(map(meaning, names)), list(map(meaning, numbered))
    if len(mine) < len(theirs) or any(
        label in mine and label != mine[number] for number, label in enumerate(theirs)
    ):
        raise UsageError(
            f"{key} gives the classes {some(names)}, but the data numbers its labels in the order "
            f"{some(numbered)}. Remove it, and list the classes in data.train.classes."
        )


def refit(model: Any, classes: Sequence[str], numbered: Sequence[str], name: str) -> None:
    """Give a trained head an output for each of `classes`, which the data calls `numbered`."""
    own = class_names(model.config)
    rows = _rows(own, numbered if len(numbered) == len(classes) else classes, name)
    if rows != list(range(len(own))):
        _select_rows(model, rows, name)
    if len(own) == 1:  # it was a regression
        model.config.problem_type = None
    model.config.update(naming(classes))


def refit_to_score(model: Any, name: str) -> None:
    if (outputs := model.config.num_labels) != 1:
        log.warning(f"{name} has {outputs:,} classes, so training gives it a new head for scores.")
        _select_rows(model, [None], name)
        model.config.update(naming(["LABEL_0"]))
    model.config.problem_type = "regression"


def _has_names(names: Sequence[str]) -> bool:
    return any(name != f"LABEL_{number}" for number, name in enumerate(names))


def _rows(own: list[str], classes: Sequence[str], name: str) -> list[int | None]:
    """Return the head's output for each class, or None where it has none."""
    if own == list(classes):
        return list(range(len(own)))
    known = {meaning(label): row for row, label in enumerate(own)}
    values = list(map(meaning, classes))
    rows = [
        own.index(c) if c in own else known.get(v) for c, v in zip(classes, values, strict=True)
    ]
    if all(row is None for row in rows):
        numeric = all(isinstance(value, Decimal) for value in values)
        if numeric and set(values) <= set(range(len(own))):
            rows = [int(value) for value in values]
            pairs = [f"{row} = {own[row]}" for row in map(int, values)]
            if _has_names(own):
                log.info(f"The labels are taken as numbers of {name}'s classes: {some(pairs)}")
        elif len(own) == len(classes) and (numeric or not _has_names(own)):
            rows = list(range(len(own)))
            pairs = [f"{a} = {b}" for a, b in zip(classes, own, strict=True)]
            log.warning(
                f"The labels are matched with {name}'s classes by their order: {some(pairs)}. "
                "If that is wrong, list them in the model's order in data.train.classes."
            )
    if new := [label for label, row in zip(classes, rows, strict=True) if row is None]:
        hint = " If they are scores, set model.kind=regression." * (len(own) == 1)
        knows = some(own) if len(own) <= 8 else f"{len(own):,} other classes"
        log.warning(
            f"{name} was trained on {knows}, so training gives it new outputs for "
            f"{plural(len(new), 'class')}: {some(new)}.{hint}"
        )
    elif len(rows) < len(own):
        log.warning(
            f"{name}'s head keeps only the data's {len(rows):,} of its {len(own):,} classes."
        )
    return rows


@torch.no_grad()
def _select_rows(model: Any, rows: list[int | None], name: str) -> None:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    head = next((h for h in reversed(layers) if h.out_features == model.config.num_labels), None)
    if head is None:
        raise UsageError(
            f"{name} has no linear head to fit to the data's classes. Name them in "
            "model.options.id2label, and set model.options.ignore_mismatched_sizes=true."
        )
    spread = getattr(model.config, "initializer_range", 0.02)
    for key, old in list(head.named_parameters()):
        new = old.new_zeros(len(rows), *old.shape[1:])
        if key == "weight":
            new.normal_(std=spread)
        for number, row in enumerate(rows):
            if row is not None:
                new[number] = old[row]
        setattr(head, key, nn.Parameter(new))
    head.out_features = model.num_labels = len(rows)
