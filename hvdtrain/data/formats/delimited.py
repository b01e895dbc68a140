"""Split the lines of a CSV or TSV file into fields."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hvdtrain.data.formats.text_files import suffix
from hvdtrain.errors import UsageError

# The rarest in prose first: if two of them split a file evenly, the rarer is meant.
SEPARATORS = ("\t", "|", ";", ",")
LONGEST_FIELD = 2**20

Line = tuple[int, str]
Row = tuple[int, list[str]]


def unquoted(field: str) -> str:
    """Undo the quoting of a whole field, whose own marks are doubled or follow a backslash."""
    if len(text := field.strip()) > 1 and text[0] == text[-1] == '"':
        for escaped in ('""', '\\"'):
            if '"' not in text[1:-1].replace(escaped, ""):
                return text[1:-1].replace(escaped, '"')
    return field


def names_in(line: str, separator: str) -> list[str]:
    """Return the fields of a line that may be a header, without the empty ones at its end."""
    return _trimmed([field.strip() for field in next(_lenient([line], separator), [])])


def usual_width(lines: list[str], separator: str) -> int:
    """Return how many fields most rows have, not counting rows of one."""
    plain = [line.split(separator) for line in lines if '"' not in line and separator in line]
    widths = Counter(len(_trimmed(row)) for row in plain or _lenient(lines, separator))
    return max((n for n in sorted(widths) if n > 1), key=widths.__getitem__, default=1)


def separator_without_header(path: str | Path, lines: list[str]) -> str:
    """Only a .csv has commas. Prose has every separator but the tab, so no other is guessed."""
    rows = [re.sub('"[^"]*"', "", line) for line in lines if line.strip()]
    common = [each for each in SEPARATORS if sum(each in row for row in rows) * 2 > len(rows)]
    if suffix(path) != ".csv" or "\t" in common:
        return "\t"
    if common and common[0] != ",":
        raise UsageError(
            f"{path} has {common[0]!r} in most rows, and no header to show what separates its "
            "columns. Add a header and choose the columns by name, or save it as a .tsv with tabs."
        )
    return ","


def read_rows(
    path: str | Path,
    lines: Iterable[Line],
    separator: str,
    width: int,
    unquote: Callable[[str], str] = unquoted,
    strip: bool = True,
) -> Iterator[Row]:
    """Yield each row's first line number and fields. `width` is the number that it should have.

    `unquote` is for a TSV's fields, whose quotation marks may be their own.
    """
    csv.field_size_limit(LONGEST_FIELD)
    tabs = separator == "\t"
    rows = _tab_rows(path, lines, width, unquote) if tabs else _csv_rows(path, lines, separator)
    return ((n, [field.strip() for field in fields]) for n, fields in rows) if strip else rows


def _csv_rows(path: str | Path, lines: Iterable[Line], separator: str) -> Iterator[Row]:
    lines = iter(lines)
    for number, line in lines:
        texts = (f"{text}\n" for _, text in itertools.chain([(number, line)], lines))
        try:
            fields = next(
                csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
            )
        except csv.Error as error:
            raise unreadable(path, number, separator, str(error)) from error
        yield number, fields


def _tab_rows(
    path: str | Path, lines: Iterable[Line], width: int, unquote: Callable[[str], str]
) -> Iterator[Row]:
    """Spreadsheets quote a TSV's fields, and corpora do not: the reading that fits `width` wins."""
    lines, ahead = iter(lines), deque[Line]()

    def following() -> Iterator[str]:
        yield from [text for _, text in ahead]
        for each in lines:
            ahead.append(each)
            yield each[1]

    while current := (ahead.popleft() if ahead else next(lines, None)):
        number, line = current
        if '"' in line and (fields := _spanning_row(itertools.chain([line], following()))):
            more = sum(field.count("\n") for field in fields)
            texts = [line, *(text for _, text in itertools.islice(ahead, more))]
            fits_unquoted = all(_fits(text.split("\t"), width) for text in texts if text.strip())
            if more and width == 1 and fits_unquoted:
                raise UsageError(
                    f"{path}, lines {number} to {number + more}, may be one row whose quoted field "
                    "spans lines, or several rows. Rename the file to .csv if it is one row, or "
                    "else to .txt."
                )
            if _fits(fields, width) and not (more and fits_unquoted):
                yield number, fields
                for _ in range(more):
                    ahead.popleft()
                continue
        yield number, [unquote(field) for field in line.split("\t")]


def _spanning_row(lines: Iterable[str]) -> list[str] | None:
    """Return the first row's fields, if it has a tab or a line end within quotes."""
    ended = (f"{line}\n" for line in lines)
    try:
        fields = next(csv.reader(ended, delimiter="\t", skipinitialspace=True, strict=True))
    except csv.Error:
        return None
    return fields if any("\t" in field or "\n" in field for field in fields) else None


def unreadable(path: str | Path, number: int, separator: str, reason: str) -> UsageError:
    return UsageError(
        f"{path}, line {number}, cannot be read ({reason}). "
        f'Put fields that hold {separator!r} in "quotes", and double the quotes inside them.'
    )


def _fits(fields: list[str], width: int) -> bool:
    return len(_trimmed(fields)) <= width <= len(fields)


def _trimmed(fields: list[str]) -> list[str]:
    return fields[: max((n for n, field in enumerate(fields, 1) if field.strip()), default=0)]


def _lenient(lines: list[str], separator: str) -> Iterator[list[str]]:
    csv.field_size_limit(LONGEST_FIELD * max(len(lines), 1))
    texts = (line.replace("\r", " ") for line in lines)
    return csv.reader(texts, delimiter=separator, skipinitialspace=True)
