"""Turn the labels in a file into classes or scores, however they are spelt."""

import logging
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal

from hvdtrain import UsageError
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,3})?")
# Such as 042 and 1E5. A program writes a number with no leading zero, and as 1e+05 or 1.0E5.
_CODE = re.compile(r"0[0-9]+|[0-9]+e[0-9]+")
_TRUTH = {"false": Decimal(0), "true": Decimal(1)}
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|average|mean):?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")
# What pandas and spreadsheets write for no value. The second lot may be classes among words.
_MISSING = {"nan", "n/a", "#n/a", "<na>", "null", "#div/0!", "#value!", "#ref!", "#name?", "#num!"}
_MISSING_NUMBER = {"na", "none", "-", "?"}

# Names the file and line of a row.
Place = Callable[[int], str]


def meaning(label: str) -> Decimal | str:
    """Return what two spellings of a label share: its number, or its words in one case."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).replace("\u2212", "-")
    return Decimal(plain) if _NUMBER.fullmatch(plain) else plain


def missing(labels: set[str], classes: Sequence[str]) -> set[str]:
    """Return the labels that stand for no value, unless they are among the `classes`."""
    meanings = {label: meaning(label) for label in {*labels, *classes}}
    marks = _MISSING | _MISSING_NUMBER
    rest = [value for value in meanings.values() if value not in marks]
    if not rest or not all(isinstance(value, Decimal) for value in rest):
        marks = _MISSING
    return {label for label in labels if meanings[label] in marks and label not in classes}


def scores(labels: list[str], place: Place) -> list[float]:
    values = list(map(meaning, labels))
    for index, value in enumerate(values):
        if isinstance(value, str) or not math.isfinite(value):
            raise UsageError(
                f"{place(index)} has the label {labels[index]!r}, but regression needs a plain "
                "number, as in 1234.5. Correct it, or set model.kind=classification."
            )
    return list(map(float, values))


def warn_of_totals(texts: list[str], values: Sequence[float], place: Place) -> None:
    rows = [index for index, text in enumerate(texts) if _TOTAL.fullmatch(text)]
    if len(values) > 4 and math.isclose(
        math.fsum(values[:-1]), values[-1] or math.nan, rel_tol=1e-6
    ):
        rows.append(len(values) - 1)
    if rows:
        log.warning(
            f"{place(rows[0])} seems to be a row of totals, but is taken for an example: "
            f"{texts[rows[0]][:40]!r}, {values[rows[0]]:g}. If it is one, remove it."
        )


def find_classes(labels: list[str], place: Place, known: Sequence[str]) -> list[str]:
    """Return the model's `known` classes if they cover the labels, or else the labels, sorted."""
    spellings = _spellings(labels)
    if known and set(spellings) <= set(map(_identity, known)):
        return list(known)
    names = [_name(value, found) for value, found in spellings.items()]
    if fraction := next(filter(_is_fraction, dict.fromkeys(labels)), None):
        names = list(set(labels))  # as they are written, since 1.1 and 1.10 may be two codes
        where = f"{place(labels.index(fraction))} has the label {fraction!r}"
        # Codes such as 401.9 recur, and measurements seldom do.
        if len(spellings) > len(labels) // 2:
            raise UsageError(
                f"{where}, which looks like a score rather than a class. Set "
                "model.kind=regression, or list the classes in data.train.classes."
            )
        log.warning(
            f"{where}, which is taken for a class. If it is a score, set model.kind=regression; "
            "if not, list the classes in data.train.classes."
        )
    if len(names) == 1:
        raise UsageError(
            f"{place(0)} and all other rows have the label {labels[0]!r}, and a classifier needs "
            "two. Check data.train.target, or list the classes in data.train.classes."
        )
    _warn_of_strays(labels, place, spellings)
    counts = Counter(map(meaning, names))
    if equal := sorted(name for name in names if counts[meaning(name)] > 1):
        log.warning(
            "These labels are taken as codes, and so as different classes: "
            f"{some(map(repr, equal))}. If they are numbers, spell each in one way."
        )
    numeric = all(isinstance(value, Decimal) for value in counts)
    return sorted(sorted(names), key=meaning if numeric else None)


def check_numbering(classes: Sequence[str], trained: Sequence[str] | None, highest: int) -> None:
    """Refuse `classes` that number a label otherwise than the training set did."""
    numbers = {_identity(name): n for n, name in enumerate(trained or ())}
    numbers |= {name: n for n, name in enumerate(trained or ())}
    found = [numbers.get(name, numbers.get(_identity(name), n)) for n, name in enumerate(classes)]
    if trained and (found != list(range(len(classes))) or highest >= len(trained)):
        raise UsageError(
            f"The classes are listed as {some(classes)}, but the model is trained on "
            f"{some(trained)}, in that order. Remove data.val.classes, or list the classes in that "
            "order."
        )


def class_numbers(labels: list[str], place: Place, classes: Sequence[str]) -> list[int]:
    """Number the labels. Classes that differ only in their spelling are told apart by it."""
    exact = {name: number for number, name in enumerate(classes)}
    alike = defaultdict(list)
    for number, name in enumerate(classes):
        alike[_identity(name)].append(number)
    numbers = {}
    for label in dict.fromkeys(labels):
        found = [exact[label]] if label in exact else alike[_identity(label)]
        if len(found) != 1:
            raise UsageError(
                f"{place(labels.index(label))} has the label {label!r}, which is not one of the "
                f"classes: {some(classes)}. Correct it, or list all in data.train.classes."
            )
        numbers[label] = found[0]
    joined = [
        " = ".join(map(repr, found))
        for found in _spellings(labels).values()
        if len(found) > len({numbers[label] for label in found})
    ]
    if joined:
        log.warning(
            f"These spellings are taken as one class each: {some(joined, 3)}. To keep such labels "
            "apart, list them in data.train.classes."
        )
    return [numbers[label] for label in labels]


def _identity(label: str) -> Decimal | str:
    """Return what the spellings of one class share."""
    value = label.casefold() if _CODE.fullmatch(label.casefold()) else meaning(label)
    return _TRUTH.get(value, value) if isinstance(value, str) else value


def _is_fraction(label: str) -> bool:
    value = meaning(label)
    return bool(_DECIMAL_COMMA.fullmatch(value)) if isinstance(value, str) else value != int(value)


def _spellings(labels: list[str]) -> dict[Decimal | str, list[str]]:
    """Group the labels by class, with the commonest spelling first."""
    spellings = defaultdict(list)
    for label, _ in Counter(labels).most_common():
        spellings[_identity(label)].append(label)
    return spellings


def _warn_of_strays(
    labels: list[str], place: Place, spellings: dict[Decimal | str, list[str]]
) -> None:
    counts = Counter(labels)
    lone = [found[0] for found in spellings.values() if len(found) == counts[found[0]] == 1]
    if len(spellings) > max(4, len(labels) // 2):
        log.warning(
            f"{plural(len(labels), 'example')} have {len(spellings):,} different labels. Check "
            "data.train.target; if they are scores, set model.kind=regression."
        )
    elif 0 < len(lone) < len(spellings):
        log.warning(
            f"Only one example has each of these labels: {some(map(repr, lone))}. The first is "
            f"{place(labels.index(lone[0]))}. Correct any that is a typo, or a row of totals."
        )


def _name(value: Decimal | str, spellings: list[str]) -> str:
    several_numbers = len(spellings) > 1 and any(meaning(each) not in _TRUTH for each in spellings)
    return str(int(value)) if several_numbers and isinstance(value, Decimal) else spellings[0]
