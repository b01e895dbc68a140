"""Sentence pairs from two aligned files or a TSV."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hvdtrain import UsageError
from hvdtrain.data.formats.delimited import unquoted
from hvdtrain.data.formats.text_files import read_lines, suffix

log = logging.getLogger(__name__)

_SIDES = re.compile(
    r"(source|target|src|tgt|trg|input|output|original|translation|sentence|text)([ _-]\w+|\d)?"
    r"|english|german|deutsch|french|spanish|italian|portuguese|russian|chinese|japanese|arabic"
    r"|(en|de|fr|es|it|pt|nl|ru|zh|ja|ko|ar|cs|pl|tr|hi|eng|deu|ger|fra|spa)([_-]\w+)?",
    re.IGNORECASE,
)
_QUOTED_OR_NOT = re.compile(r'(?:^|\t)("(?:[^"]|"")*"(?=\t|$)|[^\t]*)')
_LOOK_AHEAD = 20

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Pairs:
    """Iterates over (line number, source, target)."""

    files: tuple[str, ...]
    encoding: str = "utf-8"
    columns: Sequence[int | str] | None = None
    header: bool | None = None

    def __post_init__(self) -> None:
        tables = [file for file in self.files if suffix(file) == ".tsv"]
        if len(self.files) not in (1, 2) or (len(self.files) == 2 and tables):
            raise UsageError(
                f"The path {list(self.files)} must be one TSV file or [SOURCE_FILE,TARGET_FILE]. "
                "Join several corpora with cat."
            )
        if self.columns is not None and len(self.columns) != 2:
            raise UsageError(f"columns={self.columns} must name two: the source and the target.")

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        rows = self._table() if len(self.files) == 1 else self._aligned()
        start = list(itertools.islice(rows, _LOOK_AHEAD))
        names, start = self._split_header(start)
        source, target = self._places(names, start)
        for number, fields in itertools.chain(start, rows):
            if len(fields) <= max(source, target) and any(fields):
                raise UsageError(
                    f"{self.files[0]}, line {number}, has {len(fields)} of "
                    f"{max(source, target) + 1} columns. Put a tab between source and target."
                )
            if fields != names and (any(fields) or len(self.files) == 2):
                yield number, fields[source], fields[target]

    def _table(self) -> Iterator[Row]:
        lines = read_lines(self.files[0], self.encoding)
        start = list(itertools.islice(lines, _LOOK_AHEAD))
        rows = [line.strip().split("\t") for line in start if "\t" in line.strip()]
        all_quoted = len(rows) > 1 and all(unquoted(f) != f for row in rows for f in row if f)
        width = min(map(len, rows), default=0)
        for number, line in enumerate(itertools.chain(start, lines), 1):
            fields = [text.strip() for text in line.split("\t")]
            if len(fields) > width and len(parsed := _QUOTED_OR_NOT.findall(line)) == width:
                yield number, [unquoted(text.strip()) for text in parsed]  # a tab within quotes
            else:
                yield number, list(map(unquoted if all_quoted else _field, fields))

    def _aligned(self) -> Iterator[Row]:
        sides = itertools.zip_longest(*(read_lines(file, self.encoding) for file in self.files))
        for number, pair in enumerate(sides, 1):
            if None in pair:
                rest = [
                    text
                    for both in itertools.chain([pair], sides)
                    for text in both
                    if text is not None
                ]
                if not any(map(str.strip, rest)):
                    return  # blank lines at the end of one file
                counts = [number - 1 + len(rest) * (text is not None) for text in pair]
                raise UsageError(
                    f"{self.files[0]} has {counts[0]:,} lines and {self.files[1]} has "
                    f"{counts[1]:,}. They must be aligned line by line."
                )
            yield number, [text.strip() for text in pair]

    def _split_header(self, start: list[Row]) -> tuple[list[str] | None, list[Row]]:
        """Return the header's names, if there is one, and the rows below it."""
        named = any(isinstance(column, str) for column in self.columns or ())
        place = next((n for n, (_, fields) in enumerate(start) if sum(map(bool, fields)) > 1), None)
        if place is None or self.header is False:
            return None, start
        names = start[place][1]
        recognised = sum(bool(_SIDES.fullmatch(name)) for name in names) > 1
        return (names, start[place + 1 :]) if self.header or named or recognised else (None, start)

    def _places(self, names: list[str] | None, start: list[Row]) -> list[int]:
        if len(self.files) == 2:
            return [0, 1]
        if self.columns:
            return [self._place(column, names or []) for column in self.columns]
        sides = [number for number, name in enumerate(names or []) if _SIDES.fullmatch(name)]
        if len(sides) > 2:
            raise UsageError(f"{self.files[0]} has the columns {names}. Choose two: columns=[A,B]")
        places = sides if len(sides) == 2 else [0, 1]
        if names and re.match("target|tgt|trg|output|translation", names[places[0]].lower()):
            places.reverse()
        for place in places:
            values = [fields[place] for _, fields in start if len(fields) > place and fields[place]]
            if len(values) > 1 and all(re.fullmatch(r"[\d.,]+|[A-Za-z_-]*\d+", v) for v in values):
                raise UsageError(
                    f"Column {place + 1} of {self.files[0]} holds numbers or ids, not sentences. "
                    "Choose the source's and the target's, as in columns=[2,3]."
                )
        return places

    def _place(self, column: int | str, names: list[str]) -> int:
        folded = [name.casefold() for name in names]
        if isinstance(column, int) and column > 0:
            return column - 1
        if str(column).casefold() not in folded:
            raise UsageError(
                f"{self.files[0]} has no column {column!r}. Count from 1, or use {names}."
            )
        return folded.index(str(column).casefold())


def _field(text: str) -> str:
    # A sentence in quotation marks keeps them; doubled ones inside show a spreadsheet's quoting.
    return unquoted(text) if '""' in text else text
