"""Kaldi's tables, of which LibriSpeech's transcripts are one: an id, and the rest of the line."""

import logging
from collections.abc import Iterator
from pathlib import Path

from hvdtrain import UsageError
from hvdtrain.data.formats.delimited import SEPARATORS, read_rows, usual_width
from hvdtrain.data.formats.text_files import read_lines
from hvdtrain.text import some

log = logging.getLogger(__name__)


def read_table(path: str | Path, encoding: str) -> dict[str, tuple[int, str]]:
    """Return each id's line number and value."""
    table: dict[str, tuple[int, str]] = {}
    for number, name, value in _rows(path, encoding):
        first, earlier = table.setdefault(name, (number, value))
        if earlier != value:
            raise UsageError(
                f"{path}, lines {first} and {number}, both have the id {name}. Keep one."
            )
    return table


def _rows(path: str | Path, encoding: str) -> Iterator[tuple[int, str, str]]:
    lines = [each for each in enumerate(read_lines(path, encoding), 1) if each[1].strip()]
    for separator in SEPARATORS[1:]:
        # An id may hold the sign, but then a space follows the id in every line.
        unspaced = any(len(line.split()) == 1 for _, line in lines)
        if unspaced and all(separator in line.split()[0] for _, line in lines):
            raise UsageError(
                f"{path} has {separator!r} after each id, as in {lines[0][1][:60]!r}. "
                "Put spaces or tabs between the fields."
            )
    if sum("\t" in line for _, line in lines) * 2 > len(lines):  # perhaps a spreadsheet's
        width = max(2, usual_width([line for _, line in lines[:100]], "\t"))
        rows = list(read_rows(path, lines, "\t", width))
        # Only segments has more than an id and a value.
        if (wide := [n for n, cells in rows if any(cells[2:])]) and Path(path).name != "segments":
            log.warning(
                f"{path} has a third column, which is joined to the second: line {some(wide, 3)}. "
                "If a column holds a speaker or a note, remove it."
            )
        lines = [(number, "\t".join(cells)) for number, cells in rows]
    for number, line in lines:
        if fields := line.split(maxsplit=1):
            yield number, fields[0], "".join(fields[1:]).strip()
