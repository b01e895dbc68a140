"""The names that people give to the two sides of a corpus."""

import locale
import re
from collections.abc import Sequence

_SPELLINGS = """
ar ara arabic; bn ben bengali; cs ces cze czech; da dan danish; de deu ger german deutsch;
el ell greek; en eng english; es spa spanish español; fa fas persian; fi fin finnish;
fr fra fre french français; he heb hebrew; hi hin hindi; hu hun hungarian; id ind indonesian;
it ita italian; ja jpn japanese; ko kor korean; nl nld dutch; no nor norwegian; pl pol polish;
pt por portuguese; ro ron romanian; ru rus russian; sv swe swedish; sw swa swahili; ta tam tamil;
th tha thai; tr tur turkish; uk ukr ukrainian; ur urd urdu; vi vie vietnamese; zh zho cmn chinese
"""
_CODES = {name[:2]: name[:2] for name in locale.locale_alias if name[2:3] == "_"} | {
    name: names[0] for names in map(str.split, _SPELLINGS.split(";")) for name in names
}
_SOURCE, _TARGET = "source|src|input|original", "target|tgt|trg|output|translation"
_UNIT = "(sentence|phrase|text|word|translation)"
_SIDE = re.compile(
    rf"({_SOURCE}|{_TARGET}|sentence|text)([ _-]\w+|\d)?|[a-z]{{3}}_(latn|cyrl|arab|deva)"
    rf"|({'|'.join(_CODES.keys() - {'id'})})([_-]\w+|([ /]{_UNIT}s?)+)?",
    re.IGNORECASE,
)


def is_side(name: str) -> bool:
    """Is it a name such as en, source_text, English sentences or Target (German)?"""
    return all(map(_SIDE.fullmatch, re.split(r" ?\(", name.removesuffix(")"))))


def mentions_side(text: str) -> bool:
    words = re.findall(r"[^\W\d_]{4,}", text.casefold())
    return any(word in _CODES or word in ("source", "target") for word in words)


def go_together(first: str, second: str) -> bool:
    """Are two sides named in one manner? Beside a language, `source` may be a row's origin."""
    names = f"{first}\t{second}".casefold()
    if language(first) or language(second):
        return bool(language(first) and language(second))
    return "source" not in names.split("\t") or bool(re.search(_TARGET, names))


def language(name: str) -> str | None:
    """Return the code of the language in a name such as German, deu_Latn or text_de."""
    words = re.split(r"[ _()-]", name.casefold()) if is_side(name) else []
    return next((_CODES[word] for word in words if word in _CODES and word != "id"), None)


def is_header(fields: Sequence[str]) -> bool:
    """Does a row name two different sides? 'Hi, Hi' and 'German, Deutsch' are pairs."""
    sides = list(filter(is_side, fields))
    if sides and all(len(name) < 4 and name.istitle() for name in sides):
        return len(set(sides)) > 1 and bool({"En", "Eng", "Src"} & set(sides))  # or they are words
    return len({(name.isalpha() and language(name)) or name.casefold() for name in sides}) > 1


def is_reversed(first: str, second: str) -> bool:
    def has(role: str, name: str) -> bool:
        return bool(re.search(rf"(^|\()({role})", name.lower()))

    forwards = has(_SOURCE, first) or has(_TARGET, second)
    return not forwards and (has(_TARGET, first) or has(_SOURCE, second))


def place_of(name: str, header: Sequence[str]) -> int | None:
    """Return the one column with this name, or else with its language."""
    same = [n for n, each in enumerate(header) if each.casefold() == name.casefold()]
    if not same and (code := language(name)):
        same = [n for n, each in enumerate(header) if language(each) == code]
    return same[0] if len(same) == 1 else None
