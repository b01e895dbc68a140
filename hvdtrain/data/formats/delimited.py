"""Split the lines of a CSV or TSV file into fields."""

import csv
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hvdtrain.errors import UsageError

# The rarest in prose first: if two of them split a file evenly, the rarer is meant.
SEPARATORS = ("\t", "|", ";", ",")
LONGEST_FIELD = 2**20

Line = tuple[int, str]
Row = tuple[int, list[str]]


def unquoted(field: str) -> str:
    """Undo a spreadsheet's quoting of a whole field."""
    inner = field[1:-1]
    whole = len(field) > 1 and field[0] == field[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if whole else field


def names_in(line: str, separator: str) -> list[str]:
    """Return the fields of a line that may be a header, without the empty ones at its end."""
    return _trimmed([field.strip() for field in next(_lenient([line], separator), [])])


def usual_width(lines: list[str], separator: str) -> int:
    """Return how many fields most rows have, not counting rows of one."""
    plain = [line.split(separator) for line in lines if '"' not in line and separator in line]
    widths = Counter(len(_trimmed(row)) for row in plain or _lenient(lines, separator))
    return max((n for n in sorted(widths) if n > 1), key=widths.__getitem__, default=1)


def likely_separator(lines: list[str], otherwise: str) -> str:
    """Return the separator that gives most rows the same number of fields, for want of a header."""
    if otherwise == "\t" and any("\t" in line for line in lines):
        return otherwise

    def even_rows(separator: str) -> float:
        widths = [len(row) for row in _lenient(lines, separator) if row]
        return max((widths.count(n) / len(widths) for n in widths if n > 1), default=0)

    best = max(SEPARATORS, key=even_rows)
    return best if even_rows(best) > 0.5 else otherwise


def read_rows(
    path: str | Path,
    lines: Iterable[Line],
    separator: str,
    width: int,
    unquote: Callable[[str], str] = unquoted,
) -> Iterator[Row]:
    """Yield each row's first line number and fields. `width` is the number that it should have.

    `unquote` is for a TSV's fields, whose quotation marks may be their own.
    """
    csv.field_size_limit(LONGEST_FIELD)
    tabs = separator == "\t"
    rows = _tab_rows(path, lines, width, unquote) if tabs else _csv_rows(path, lines, separator)
    return ((number, [field.strip() for field in fields]) for number, fields in rows)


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
                    f"{path}, lines {number} to {number + more}, may be one row in quotes, or "
                    "several. Name the file .csv if quotes join lines, or else .txt."
                )
            if _fits(fields, width) and not (more and fits_unquoted):
                yield number, fields
                for _ in range(more):
                    ahead.popleft()
                continue
        yield number, [unquote(field.strip()) for field in line.split("\t")]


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
