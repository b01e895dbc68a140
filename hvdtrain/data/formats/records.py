"""Read the records of CSV, TSV and JSON files, and notice them in what should be plain text."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdtrain.data.formats import delimited
from hvdtrain.data.formats.text_files import LONGEST_LINE, read_lines, read_text, suffix
from hvdtrain.errors import UsageError
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)

JSON = (".jsonl", ".json", ".ndjson", ".jsonlines")
TABLES = (".csv", ".tsv", *JSON)
_TITLE_LINES = 10
_COLUMN_NAME = re.compile(
    r"(text|sentence|review|message|content|body|prompt|question|answer|response|completion|input"
    r"|output|source|target|summary|article|label|class|category|sentiment|score|rating)s?\d?|v\d"
)


class MissingColumnError(UsageError):
    """A CSV or TSV file as a whole lacks a column."""


def read_json(
    path: str | Path, encoding: str | None = None, longest: int | None = None
) -> Iterator[tuple[str, int, Any]]:
    """Yield ("line", number, value) for JSON lines, or ("entry", number, value) for one array.

    Either is found under either suffix. NaN, which pandas writes for an empty cell, is None.
    With `longest`, lines may be that long, and even a .json file of them is not held whole.
    """
    decoder = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
    if suffix(path) == ".json" and not (longest and _starts_with_object_line(path, encoding)):
        yield from _json_document(path, encoding, decoder)
        return
    numbered = enumerate(read_lines(path, encoding, longest or LONGEST_LINE), 1)
    lines = (each for each in numbered if each[1].strip())
    for count, (number, line) in enumerate(lines):
        if not count and re.match(r"\s*(\[|\{\s*$)", line):
            yield from _json_document(path, encoding, decoder)
            return
        try:
            yield "line", number, decoder.decode(line)
        except json.JSONDecodeError as error:
            raise _not_json(path, number, error) from error


def _starts_with_object_line(path: str | Path, encoding: str | None) -> bool:
    first = next((line for line in read_lines(path, encoding, longest=-1) if line.strip()), "")
    with contextlib.suppress(ValueError):
        return first.lstrip().startswith("{") and bool(json.loads(first))
    return False


def _json_document(
    path: str | Path, encoding: str | None, decoder: json.JSONDecoder
) -> Iterator[tuple[str, int, Any]]:
    text, end, number, counted = read_text(path, encoding), 0, 1, 0
    next_value = re.compile(r"[^\s\ufeff]").search
    while found := next_value(text, end):
        number, counted = number + text.count("\n", counted, found.start()), found.start()
        try:
            value, after = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise _not_json(path, error.lineno, error) from error
        if isinstance(value, list) and not end and not next_value(text, after):
            yield from (("entry", n, entry) for n, entry in enumerate(value, 1))
        else:
            yield "line", number, value
        end = after


def _not_json(path: str | Path, number: int, error: json.JSONDecodeError) -> UsageError:
    return UsageError(
        f"{path}, line {number}, is not JSON at column {error.colno} ({error.msg}). "
        "Write an object on each line, or one array of them."
    )


def read_records(
    path: str | Path,
    columns: Sequence[str | int],
    encoding: str | None = None,
    every_row: bool = False,
) -> Iterator[tuple[int, list[Any]]]:
    """Yield the line number and these columns of each row of a CSV, TSV or JSON file.

    A column is a name in the header, or a number from 1. Numbers need no header. `every_row`
    keeps a table's empty rows, and those that repeat its header.
    """
    if any(isinstance(column, int) and column < 1 for column in columns):
        raise UsageError(f"{path} has no columns {some(columns)}. Columns are numbered from 1.")
    if suffix(path) in JSON:
        return _json_records(path, columns, encoding)
    return _table_records(path, columns, encoding, every_row)


def _key(name: str | int) -> str:
    return str(name).strip().casefold()


def _json_records(
    path: str | Path, columns: Sequence[str | int], encoding: str | None
) -> Iterator[tuple[int, list[Any]]]:
    for count, (unit, number, row) in enumerate(read_json(path, encoding)):
        where = f"{path}, {unit} {number},"
        if not isinstance(row, dict):
            raise UsageError(
                f"{where} is not a JSON object with the keys {some(columns)}. Fix or remove it."
            )
        values = {_key(name): value for name, value in row.items()}
        if absent := [name for name in columns if _key(name) not in values]:
            remedy = "" if count else " If no row has it, set the columns in the data config."
            raise UsageError(
                f"{where} has no {absent[0]!r}, only {some(row) or 'an empty object'}. Add it, or "
                f"remove the row.{remedy}"
            )
        fields = [row.get(name, values[_key(name)]) for name in columns]
        if any(isinstance(each, str) and re.search("[\ud800-\udfff]", each) for each in fields):
            raise UsageError(
                f"{where} has half of a Unicode character (a lone surrogate), such as \\ud83d "
                "alone. Remove it."
            )
        yield number, fields


def _table_records(
    path: str | Path, columns: Sequence[str | int], encoding: str | None, every_row: bool
) -> Iterator[tuple[int, list[Any]]]:
    lines = enumerate(read_lines(path, encoding), 1)
    start = list(itertools.islice(lines, 10 * _TITLE_LINES))
    place, header, separator = _find_header(path, start, columns)
    below = start[place + 1 :]
    width = len(header) or delimited.usual_width([line for _, line in below], separator)
    places = [c - 1 if isinstance(c, int) else header.index(_key(c)) for c in columns]
    if max(places) >= width:
        raise MissingColumnError(
            f"{path} has no column {max(places) + 1}: split at {separator!r}, its rows have "
            f"{plural(width, 'column')}. Check its suffix, and the data config's columns."
        )
    if above := [number for number, line in start[: max(place, 0)] if line.strip(" \t,;")]:
        log.info(f"Left out of {path} as a title: {plural(len(above), 'line')} ({some(above)}).")
    names = sorted(header)
    for number, fields in delimited.read_rows(
        path, itertools.chain(below, lines), separator, width, strip=False
    ):
        if "".join(fields[width:]).strip():
            others = "the header has" if header else "most rows have"
            reason = f"{len(fields)} fields, but {others} {width}"
            raise delimited.unreadable(path, number, separator, reason)
        if not "".join(fields).strip():
            if every_row:
                yield number, [""] * len(columns)
        elif header and sorted(again := list(map(_key, fields[:width]))) == names:
            # Files joined with cat repeat the header, and not always in the same order.
            places, header = [again.index(header[each]) for each in places], again
            log.info(f"{path}, line {number}, is taken for a repeat of the header.")
            if every_row:
                yield number, [fields[each] for each in places]
        elif absent := [c for c, each in zip(columns, places, strict=True) if each >= len(fields)]:
            raise UsageError(
                f"{path}, line {number}, has no {_column(absent[0])}. Add it, or remove the row."
            )
        else:
            yield number, [fields[each] for each in places]


def _column(column: str | int) -> str:
    return f"column {column}" if isinstance(column, int) else repr(column)


def _are_column_names(names: list[str]) -> bool:
    return len(set(names)) == len(names) and all(map(_COLUMN_NAME.fullmatch, names))


def _find_header(
    path: str | Path, start: list[delimited.Line], columns: Sequence[str | int]
) -> tuple[int, list[str], str]:
    """Return the header's place in `start`, its names and the separator. With none, -1 and []."""
    wanted = {_key(column) for column in columns if not isinstance(column, int)}
    full = [(place, number, line) for place, (number, line) in enumerate(start) if line.strip()]
    top, _, first = full[0] if full else (0, 0, "")
    if not wanted:
        separator = delimited.separator_without_header(path, [line for _, line in start])
        names = delimited.names_in(first.casefold(), separator)
        chosen = [name for number, name in enumerate(names, 1) if number in columns]
        # pandas numbers the columns that have no names.
        numbered = re.fullmatch(r"\W?0\W1(\W\d+)*", first)
        if numbered or (chosen and _are_column_names(chosen)):
            log.info(f"{path} starts with {first[:60]!r}, which is taken for a header.")
            return top, names, separator
        fields = [field[:40] for field in delimited.names_in(first, separator)]
        log.info(f"{path} is read without a header: its first row is {fields}.")
        return -1, [], separator
    usual = "\t" if suffix(path) == ".tsv" else ","
    for place, number, line in full[:_TITLE_LINES]:
        for separator in (usual, *delimited.SEPARATORS):
            names = delimited.names_in(line.casefold(), separator)
            if wanted <= set(names):
                if any(names.count(name) > 1 for name in wanted):
                    raise UsageError(f"{path}, line {number}, names a column twice. Rename one.")
                return place, names, separator
    raise MissingColumnError(
        f"{path} has no header with the columns {some(columns)}; it starts {first[:80]!r}. "
        "Add a header row, or set the columns in the data config: their names, or numbers from 1."
    )


def read_plain(path: str | Path, encoding: str | None = None) -> Iterator[str]:
    """Yield lines that are each an example, with a warning if they seem to be records."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if number == 1 and (doubt := doubt_about_plain(path, line)):
            log.warning(doubt)
        yield line


def doubt_about_plain(path: str | Path, first_line: str) -> str | None:
    """Say why a file may not be plain text. That is no error: a model may learn any notation."""
    names = (delimited.names_in(first_line.casefold(), each) for each in delimited.SEPARATORS)
    if suffix(path) in JSON or re.match(r'\s*(\[\s*)?(\{\s*"[^"]*"\s*:|[{[]\s*$)', first_line):
        kind = "JSON"
    elif re.match(r"\s*<(\?xml|!doctype|html|tmx|(src|ref|tst)set)\b", first_line, re.IGNORECASE):
        kind = "markup"
    elif suffix(path) in TABLES or any(len(n) > 1 and _are_column_names(n) for n in names):
        kind = "a table"
    else:
        return None
    return (
        f"{path} seems to be {kind}, but each whole line is taken as text, starting with "
        f"{first_line[:60]!r}. If that is not meant, give a file with only the text."
    )
