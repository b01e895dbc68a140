"""The rows of text files, as strings, with the file and line of each."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hvdtrain import UsageError
from hvdtrain.data.formats.records import TABLES, MissingColumnError, read_plain, read_records
from hvdtrain.data.formats.text_files import read_lines, suffix
from hvdtrain.text import plural, some

log = logging.getLogger(__name__)

MOST_CHARACTERS = 2 * 10**9
CHAT_COLUMNS = ("messages", "conversations", "conversation")


class Row(NamedTuple):
    path: str
    line: int
    fields: list[str]

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"


def read_rows(
    paths: Sequence[str], columns: list[Any], encoding: str | None, prompts: bool = False
) -> Iterator[Row]:
    """A file that is no table has a row on each line. Of `prompts`, no row is left out."""
    characters = 0
    for path in paths:
        for line, fields in _records(path, columns, encoding, prompts):
            if (characters := characters + sum(map(len, fields))) > MOST_CHARACTERS:
                raise UsageError(
                    f"{path} takes the text past {MOST_CHARACTERS:,} characters, the most that is "
                    "held in memory. Tokenize it beforehand, and write a dataset that reads the "
                    "tokens from the disk."
                )
            yield Row(path, line, fields)


def warn_of_unused_column(paths: Sequence[str], column: Any) -> None:
    if column != "text" and (plain := [path for path in paths if suffix(path) not in TABLES]):
        log.warning(
            f"{some(plain, 3)} has no column {column}: it is not a {some(TABLES)} file, so each "
            "whole line is an example. If it is a table, rename it."
        )


def warn_of_indentation(rows: list[Row], columns: int) -> None:
    # A single space is a slip, or follows a separator.
    if places := [
        row.place for row in rows if any(x.startswith(("  ", "\t")) for x in row.fields[:columns])
    ]:
        log.warning(
            f"Indentation is removed from {plural(len(places), 'example')}: {some(places, 3)}. "
            "Set data.train.strip=false to keep it, or true to end this warning."
        )


def without(rows: list[Row], unwanted: list[bool], reason: str) -> list[Row]:
    """Leave rows out, and say which."""
    lines: dict[str, list[int]] = {}
    for row, leave in zip(rows, unwanted, strict=True):
        if leave:
            lines.setdefault(row.path, []).append(row.line)
    for path, numbers in lines.items():
        log.warning(
            f"Left out of {path} {reason}: {plural(len(numbers), 'line')} ({some(numbers)})."
        )
    return [row for row, leave in zip(rows, unwanted, strict=True) if not leave]


def _records(
    path: str, columns: list[Any], encoding: str | None, prompts: bool
) -> Iterator[tuple[int, list[str]]]:
    if suffix(path) not in TABLES:
        if len(columns) > 1:
            next(read_lines(path, encoding), None)  # a binary file is refused for what it is
            raise UsageError(f"{path} needs the columns {some(columns)}, in a {some(TABLES)} file.")
        yield from ((n, [line]) for n, line in enumerate(read_plain(path, encoding), 1))
        return
    try:
        for line, values in read_records(path, columns, encoding, every_row=prompts):
            yield (
                line,
                [_field(v, path, line, name) for name, v in zip(columns, values, strict=True)],
            )
    except MissingColumnError:
        if not prompts:
            raise
        log.warning(
            f"{path} has no column {columns[0]!r}, so each whole line is an example. If it is a "
            "table, give it the training file's columns."
        )
        yield from ((n, [line]) for n, line in enumerate(read_lines(path, encoding), 1))
    except UsageError as error:
        if column := _chat_column(path, encoding):
            raise UsageError(
                f"{path} holds chats, in {column!r}, which data=text cannot train on. Use "
                "experiment=sft, which applies the model's chat template."
            ) from error
        raise


def _field(value: Any, path: str, line: int, column: Any) -> str:
    if isinstance(value, list | dict):
        raise UsageError(
            f"{path}, line {line}, has {'a list' if isinstance(value, list) else 'an object'} in "
            f"{column!r}, but needs one text, label or number. Flatten it, or name another column "
            "in data.train.text or data.train.target."
        )
    return "" if value is None else str(value)


def _chat_column(path: str, encoding: str | None) -> str | None:
    for column in CHAT_COLUMNS:
        try:
            _, (value,) = next(read_records(path, [column], encoding))
        except (UsageError, StopIteration):
            continue
        if isinstance(value, list):
            return column
    return None
