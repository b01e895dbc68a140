"""Read a lexicon as Kaldi, CMUdict, the Montreal Forced Aligner or a spreadsheet writes it."""

import itertools
import logging
import re

from hvdtrain import UsageError
from hvdtrain.data.formats import delimited
from hvdtrain.data.formats.delimited import Line, Row
from hvdtrain.data.formats.text_files import read_lines
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)

_COMMENT = re.compile(r"^\s*(;;;|#(\s|$)).*|\s#(\s.*|$)")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)(e[+-]?\d+)?%?", re.IGNORECASE)
# No phone is spelt like this, though X-SAMPA has 1, 2 and 9.
_FRACTION = re.compile(r"[+-]?(\d*[.,]\d+(e[+-]?\d+)?|\d+e[+-]\d+|[\d.]+%|1\.)", re.IGNORECASE)
# What pandas and spreadsheets write for no number. The second lot may be phones too.
_NO_NUMBER = re.compile(r"NaN|#?N/A|n/a|<NA>|null|NULL|#[A-Z/0]+[!?]")
_NO_NUMBER_OR_PHONE = ("nan", "NA", "None", "-", "?")
_FROM_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PROSE = re.compile(r"[A-Za-z][a-z]{3,}\W?")
_NAMES = (
    re.compile(r"(word|spelling|grapheme)s?|orthography", re.IGNORECASE),
    re.compile(r"(phone|phoneme|pronunciation|transcription)s?|ipa", re.IGNORECASE),
)
_TITLE_LINES = 5


def read(path: str, encoding: str) -> list[str]:
    """Return a file's entries as 'word phone phone ...', sorted, each once."""
    whole = list(enumerate(read_lines(path, encoding), 1))
    lines = [(number, _COMMENT.sub("", line)) for number, line in whole]
    lines = [(number, line) for number, line in lines if re.search(r"[^\s,;]", line)]
    rows = _below_title(path, _split(path, lines))
    if not rows:
        raise UsageError(f"{path} has no pronunciations. Check the path.")
    narrow = [[x.translate(_FROM_FULL_WIDTH) for x in fields[1:]] for _, fields in rows]
    column = _has_numbers_first(narrow)
    weighted = column or any(_FRACTION.fullmatch(x) for each in narrow for x in each[:1])
    if column and any(each[0].isdecimal() and int(each[0]) > 1 for each in narrow):
        log.warning(f"The number after each word of {path} is taken for a count, and is ignored.")
    entries = set()
    for (number, (word, *rest)), plain in zip(rows, narrow, strict=True):
        skipped = max(_probabilities(plain), column) if weighted else 0
        phones = rest[skipped:]
        if not phones or any(
            _FRACTION.fullmatch(x) or (weighted and _NO_NUMBER.fullmatch(x))
            for x in plain[skipped:]
        ):
            fault = "a number among the phones of" if phones else "no phones for"
            raise UsageError(
                f"{path}, line {number}, has {fault} {word[:40]!r}. Write a word, perhaps one or "
                "four probabilities, and its phones, with spaces between."
            )
        entries.add(" ".join([re.sub(r"(?<=.)\(\d+\)$", "", word).lower(), *phones]))
    phones = sorted({phone for entry in entries for phone in entry.split()[1:]})
    _doubt_comments(path, whole, set(phones))
    if len(phones) > max(100, len(entries) / 2):
        log.warning(
            f"{path} has {len(phones):,} phones for {len(entries):,} entries: {some(phones, 4)}. "
            "Put spaces between the phones of a word."
        )
    return sorted(entries)


def _is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field) or _NO_NUMBER.fullmatch(field))


def _has_numbers_first(rows: list[list[str]]) -> bool:
    """Has every word a probability or a count? A lexicon may also number all its phones."""
    if len(rows) < 2 or not all(row[1:] for row in rows):
        return False
    firsts = {row[0] for row in rows}.difference(_NO_NUMBER_OR_PHONE)
    numbered = firsts != {"1"} and all(row[-1].isdecimal() for row in rows)
    return bool(firsts) and all(map(_is_number, firsts)) and not numbered


def _doubt_comments(path: str, lines: list[Line], phones: set[str]) -> None:
    """CMUdict's comments are words. Other lexicons put # between the parts of a compound."""
    doubtful = []
    for number, line in lines:
        if (comment := _COMMENT.search(line)) and comment.start():
            rest = [x for x in comment[0].split() if x != "#"]
            if rest and (phones.issuperset(rest) or not re.search("[a-z]{3}", comment[0])):
                doubtful.append(number)
    if doubtful:
        log.warning(
            f"{path}, line {some(doubtful, 3)}, is cut at a #, which starts a comment. If phones "
            "follow it, remove the #."
        )


def _probabilities(fields: list[str]) -> int:
    """Count the leading numbers: none, a pronunciation's probability, or three more for silence."""
    numbers = list(itertools.takewhile(_is_number, fields))
    # Other whole numbers may be phones.
    if not numbers or (numbers[0].isdecimal() and numbers[0] not in ("0", "1")):
        return 0
    silence = any(map(_FRACTION.fullmatch, numbers[1:4])) or numbers[1:] == ["0", "1", "1"]
    return 4 if silence and len(numbers) >= 4 else 1


def _split(path: str, lines: list[Line]) -> list[Row]:
    """Return each line's word and the fields after it."""
    for separator in delimited.SEPARATORS:
        # With spaces between fields, a tab is one more space, and a comma is part of a word.
        found = (
            separator in (line if separator == "\t" else line.split()[0][1:]) for _, line in lines
        )
        if sum(found) * 2 > len(lines):
            return _split_table(path, lines, separator)
    return [(number, line.split()) for number, line in lines]


def _split_table(path: str, lines: list[Line], separator: str) -> list[Row]:
    width = max(2, delimited.usual_width([line for _, line in lines[:100]], separator))
    table = _named_columns(path, list(delimited.read_rows(path, lines, separator, width)))
    rows, phrases = [], []
    for number, cells in table:
        words, *rest = [cell.split() for cell in cells if cell] or [[]]
        if any(cell[1:] and not any(map(_is_no_phone, cell)) for cell in rest[:-1]):
            raise UsageError(f"{path}, line {number}, has a column after its phones. Remove it.")
        if rest and len(words) > 1 and not _FRACTION.fullmatch(words[1]):
            phrases.append(number)
        elif fields := [*words, *itertools.chain(*rest)]:
            rows.append((number, fields))
    if len(phrases) > len(rows):
        raise UsageError(
            f"{path}, line {phrases[0]}, has several words in its first column. "
            "Put one word there, and its phones in the last."
        )
    if phrases:
        log.warning(
            f"Left out of {path}, since transcripts are looked up word by word: "
            f"{plural(len(phrases), 'phrase')} (line {some(phrases)})."
        )
    return rows


def _named_columns(path: str, table: list[Row]) -> list[Row]:
    """Below a header, keep only the word and its phones."""
    for place, (number, cells) in enumerate(table[:_TITLE_LINES]):
        words, phones = ([n for n, x in enumerate(cells) if name.fullmatch(x)] for name in _NAMES)
        if len(words) == len(phones) == 1:
            log.info(f"{path} is read from below its header, in line {number}.")
            chosen = (*words, *phones)
            return [
                (n, [x for c in chosen for x in row[c : c + 1]]) for n, row in table[place + 1 :]
            ]
    return table


def _is_no_phone(field: str) -> bool:
    return bool(_FRACTION.fullmatch(field) or _PROSE.fullmatch(field))


def _below_title(path: str, rows: list[Row]) -> list[Row]:
    """Leave out first lines such as 'word pronunciation', which have words in place of phones."""

    def is_prose(row: Row) -> bool:
        word, *phones = row[1]
        if word.lower() in map(str.lower, phones) or any(map(_FRACTION.fullmatch, phones)):
            return False
        return word[0].isalnum() and any(
            _PROSE.fullmatch(x) or _NAMES[1].fullmatch(x) for x in phones
        )

    top = itertools.takewhile(lambda row: is_prose(row) or not row[1][1:], rows[:_TITLE_LINES])
    last = max((n for n, row in enumerate(top, 1) if is_prose(row)), default=0)
    # A lexicon of syllables has such phones throughout.
    if last in (0, len(rows)) or any(map(is_prose, rows[last:])):
        return rows
    title = some(repr(" ".join(fields)) for _, fields in rows[:last])
    log.warning(f"Left out of {path} as a title or header: {title}. A comment starts with ;;;")
    return rows[last:]
