"""Read text files as people save them: any BOM, CRLF, gzip. Only a line feed ends a line."""

import codecs
import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from hvdtrain.errors import UsageError

LONGEST_LINE = 2**20
TABLES = (".csv", ".tsv", ".jsonl")
# UTF-32's marks first: the little-endian one starts like UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def suffix(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def read_lines(path: str | Path, encoding: str = "utf-8") -> Iterator[str]:
    """Yield a file's lines without their ends. A byte order mark overrules `encoding`."""
    number = 0
    try:
        with _open_bytes(Path(path).expanduser()) as raw:
            encoding = _marked(raw.peek(4), encoding)  # type: ignore[attr-defined]
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="\n")  # type: ignore[type-var]
            while line := text.readline(LONGEST_LINE):
                number += 1
                if fault := _fault(line, number, encoding):
                    raise UsageError(f"{path}, line {number}, {fault}")
                # Files joined with cat have a mark at the start of each part.
                yield line.rstrip("\r\n").lstrip("\ufeff")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UsageError(
            f"{path} is damaged after line {number} ({error}). Copy it again."
        ) from error
    except LookupError as error:
        raise UsageError(f"encoding={encoding} is not known. Try utf-8 or cp1252.") from error


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """Return a whole file, for formats such as JSON whose lines may be of any length."""
    try:
        with _open_bytes(Path(path).expanduser()) as raw:
            content = raw.read()
        return content.decode(_marked(content, encoding))
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError, LookupError) as error:
        raise UsageError(
            f"{path} is not whole {encoding} text ({error}). Save it again."
        ) from error


# This and _open_bytes stay because each library changes what some file reads as. xopen trusts the
# suffix, and takes text that starts "BZh" for bzip2. webencodings lacks UTF-32, and reads latin1 as
# cp1252. charset-normalizer takes "+/v8" for a UTF-7 mark, and may overrule `encoding`.
def _marked(start: bytes, otherwise: str) -> str:
    return next((name for mark, name in _MARKS if start.startswith(mark)), otherwise)


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = path.is_file() and file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if compressed else path.open("rb")  # type: ignore[return-value]


def _fault(line: str, number: int, encoding: str) -> str | None:
    if number == 1 and not line.endswith("\n") and "\r" in line.rstrip("\r"):
        return "has carriage returns and no line feed. Save it with LF or CRLF line ends."
    if len(line) == LONGEST_LINE:
        return f"is over the limit of {LONGEST_LINE:,} characters. Split it."
    if "\0" in line:
        return (
            "has NUL bytes. If the file is UTF-16 text, set encoding=utf-16-le or save it as UTF-8."
        )
    try:
        line.isascii() or line.encode()
    except UnicodeEncodeError:
        return f"is not {encoding} text. Save it as UTF-8, or set one such as encoding=cp1252."
    return None


def read_records(
    path: str | Path, columns: list[str], encoding: str = "utf-8"
) -> Iterator[tuple[int, list[Any]]]:
    """Yield the line number and these columns of each row of a CSV, TSV or JSON-lines file."""
    lines = read_lines(path, encoding)
    rows = (
        _json_rows(path, lines) if suffix(path) == ".jsonl" else _table_rows(path, lines, columns)
    )
    for number, row in rows:
        if absent := [name for name in columns if _key(name) not in row]:
            raise UsageError(
                f"{path}, line {number}, has no {absent[0]!r}. Add it, or remove the row."
            )
        yield number, [row[_key(name)] for name in columns]


def _key(name: str) -> str:
    return name.strip().casefold()


def _json_rows(path: str | Path, lines: Iterator[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        try:
            row = dict(json.loads(line).items()) if line.strip() else None
        except (ValueError, AttributeError) as error:
            raise UsageError(f"{path}, line {number}, is not a JSON object ({error}).") from error
        if row is not None:
            yield number, {_key(name): value for name, value in row.items()}


def _table_rows(
    path: str | Path, lines: Iterator[str], columns: list[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    above, header, delimiter = _find_header(path, lines, columns)
    # In a TSV a quotation mark is text, unless a spreadsheet has put it round a whole field.
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    csv.field_size_limit(LONGEST_LINE)
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(
        ended, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    try:
        for row in reader:
            fields = [(unquoted(f.strip()) if delimiter == "\t" else f).strip() for f in row]
            if any(fields[len(header) :]):
                raise csv.Error(f"{len(fields)} fields, but the header has {len(header)}")
            if any(fields) and list(map(_key, fields[: len(header)])) != header:
                yield above + reader.line_num, dict(zip(header, fields, strict=False))
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {above + reader.line_num}, cannot be read ({error}). "
            f'Put fields that hold {delimiter!r} in "quotes", and double the quotes inside them.'
        ) from error


def unquoted(field: str) -> str:
    """Undo a spreadsheet's quoting of a field that has quotation marks in it."""
    inner = field[1:-1]
    whole = len(field) > 1 and field[0] == field[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if whole else field


def _find_header(
    path: str | Path, lines: Iterator[str], columns: list[str]
) -> tuple[int, list[str], str]:
    """Return the header's line number, names and delimiter. A title may stand above it."""
    first, wanted = "", set(map(_key, columns))
    usual = "\t" if suffix(path) == ".tsv" else ","
    for number, line in zip(range(1, 11), lines, strict=False):
        first = first or line
        for delimiter in (usual, "\t", ",", ";", "|"):
            names = [_key(unquoted(name.strip())) for name in line.split(delimiter)]
            if wanted <= set(names):
                if any(names.count(name) > 1 for name in wanted):
                    raise UsageError(f"{path}, line {number}, names a column twice. Rename one.")
                return number, names, delimiter
    raise UsageError(
        f"{path} has no header with the columns {', '.join(columns)}; it starts {first[:80]!r}. "
        "Add a header row, or set the columns' names in the data config."
    )
