"""Sentence pairs from two aligned files or a table."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from hvdtrain import UsageError
from hvdtrain.data.formats import delimited
from hvdtrain.data.formats.delimited import Line, Row, unquoted
from hvdtrain.data.formats.records import JSON, doubt_about_plain
from hvdtrain.data.formats.text_files import read_lines, suffix
from hvdtrain.recipes.translation import headers
from hvdtrain.text import plural, some

_LOOK_AHEAD, _TITLE_LINES = 200, 10


@dataclass
class Pairs:
    """Iterates over (line number, source, target).

    `trained_on` names the training set's source and target, and `trained_places` are their columns
    if not the first two. A pass leaves this set's in `sides` and `places`, and in `remarks` what
    the user should be told, as logging levels and texts.
    """

    files: tuple[str, ...]
    encoding: str = "utf-8"
    columns: Sequence[int | str] | None = None
    header: bool | None = None
    trained_on: Sequence[str] | None = None
    trained_places: Sequence[int] | None = None
    sides: list[str] | None = field(default=None, init=False)
    places: list[int] | None = field(default=None, init=False)
    remarks: list[tuple[int, str]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        tables = [file for file in self.files if suffix(file) == ".tsv"]
        if len(self.files) not in (1, 2) or (len(self.files) == 2 and tables):
            raise UsageError(
                f"The path {list(self.files)} must be one TSV file or [SOURCE_FILE,TARGET_FILE]. "
                "Join several corpora with cat."
            )
        if self.columns is not None and (
            isinstance(self.columns, str | int) or len(self.columns) != 2
        ):
            raise UsageError(
                f"data.columns={self.columns} must name two columns: the source and the target."
            )
        if self.columns and self.columns[0] == self.columns[1]:
            raise UsageError(
                f"data.columns={self.columns} names one column twice. Name two different ones."
            )

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        self.sides, self.remarks = None, []
        return self._table() if len(self.files) == 1 else self._aligned()

    def _remark(self, text: str, level: int = logging.WARNING) -> None:
        self.remarks.append((level, text))

    def _aligned(self) -> Iterator[tuple[int, str, str]]:
        rows = self._line_by_line()
        start = list(itertools.islice(rows, _LOOK_AHEAD))
        for file, line in zip(self.files, start[0][1] if start else [], strict=False):
            if doubt := doubt_about_plain(file, line):
                self._remark(doubt)
        if self.columns:
            self._remark(
                f"data.columns={self.columns} does not apply to {self.files[0]}, which is not a "
                "table."
            )
        place, names = self._header_among(start), []
        endings = [suffix(file)[1:] for file in self.files]
        if place is None:
            self._doubt_first_pair([(number, pair[0], pair[1]) for number, pair in start])
            self._set_sides(endings if all(map(headers.language, endings)) else None)
        else:
            self._set_sides(names := start[place][1])
            self._remark_on_header(start[: place + 1])
            del start[: place + 1]
        yield from self._pairs(itertools.chain(start, rows), names, [0, 1], 2)

    def _line_by_line(self) -> Iterator[Row]:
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

    def _table(self) -> Iterator[tuple[int, str, str]]:
        (file,) = self.files
        if suffix(file) in JSON:
            raise UsageError(f"{file} is JSON. Write its pairs as a TSV, or as two aligned files.")
        lines = enumerate(read_lines(file, self.encoding), 1)
        start = list(itertools.islice(lines, _LOOK_AHEAD))
        separator = self._separator(start)
        top = [(number, delimited.names_in(line, separator)) for number, line in start]
        place, names, header = self._header_among(top), [], None
        if place is not None:
            names, header = top[place][1], start[place][1]
            del start[: place + 1]
        width = len(names) or max(2, delimited.usual_width([line for _, line in start], separator))
        unquote = self._unquoting(header, start) if separator == "\t" else unquoted
        rows = delimited.read_rows(file, itertools.chain(start, lines), separator, width, unquote)
        first = list(itertools.islice(rows, _LOOK_AHEAD))
        source, target = places = self._places(names, first)
        self.places = None if places == [0, 1] else places
        if place is not None:
            self._set_sides([names[each] for each in places] if max(places) < width else None)
            self._remark_on_header(top[: place + 1])
        else:
            whole = [(n, row[source], row[target]) for n, row in first if len(row) > max(places)]
            self._doubt_first_pair(whole)
            if self.trained_places and not self.columns:
                numbers = ",".join(str(each + 1) for each in self.trained_places)
                self._remark(
                    f"{file} has no header, so column 1 is taken for the source and 2 for the "
                    f"target, but training read the columns [{numbers}]. Add a header, or set "
                    "data.val.columns."
                )
            elif width > 2 and not self.columns:
                self._remark(
                    f"{file} has {width} columns, and the first two are taken for the source and "
                    "the target. data.columns chooses others.",
                    logging.INFO if separator == "\t" else logging.WARNING,
                )
        yield from self._pairs(itertools.chain(first, rows), names, places, width)

    def _separator(self, start: list[Line]) -> str:
        lines = [line for _, line in start]
        if suffix(self.files[0]) != ".csv" and sum("\t" in line for line in lines) > 1:
            return "\t"
        for line, separator in itertools.product(lines[:_TITLE_LINES], delimited.SEPARATORS):
            if self._names_sides(delimited.names_in(line, separator)):
                return separator
        return delimited.separator_without_header(self.files[0], lines)

    def _unquoting(self, header: str | None, start: list[Line]) -> Callable[[str], str]:
        """A sentence keeps its quotation marks, unless the header or nearly every cell has them."""
        cells = [(n, x) for n, line in start for x in line.split("\t") if re.search(r"[^\W\d]", x)]
        quoted = [(number, cell) for number, cell in cells if unquoted(cell) != cell]
        if header is None:
            by_program = len({n for n, _ in quoted}) > 1 and len(quoted) >= 0.75 * len(cells)
        else:
            by_program = any(unquoted(name) != name for name in header.split("\t"))
        if by_program:
            self._remark(
                f"The quotation marks around the cells of {self.files[0]} are removed. If they "
                "are the sentences' own, give two aligned files.",
                logging.INFO if header or quoted == cells else logging.WARNING,
            )
            return unquoted
        if kept := [(number, cell) for number, cell in quoted if '""' not in cell]:
            self._remark(
                f"{self.files[0]}, line {kept[0][0]}, keeps the quotation marks of "
                f"{kept[0][1][:40]!r}, and so do others like it. If a spreadsheet put them there, "
                "save the table as CSV."
            )
        return lambda text: unquoted(text) if '""' in text else text

    def _pairs(
        self, rows: Iterable[Row], names: list[str], places: list[int], width: int
    ) -> Iterator[tuple[int, str, str]]:
        file, wide, repeats = self.files[0], [], []
        names = [name.casefold() for name in names]
        known = set(names)
        for number, fields in rows:
            if not any(fields) and len(self.files) == 1:
                continue
            if len(fields) <= max(places):
                raise UsageError(
                    f"{file}, line {number}, has {len(fields)} of {max(places) + 1} columns. "
                    "Put a tab between source and target, or name two files: [SOURCE,TARGET]."
                )
            if fields[0].casefold() in known and known == set(
                again := [name.casefold() for name in fields[:width]]
            ):
                # Files joined with cat repeat the header, and not always in the same order.
                places, names = [again.index(names[each]) for each in places], again
                repeats.append(number)
                continue
            if any(fields[width:]):
                wide.append(number)
            yield number, fields[places[0]], fields[places[1]]
        if repeats:
            self._remark(f"{file} repeats its header, at line {some(repeats)}.", logging.INFO)
        if wide:
            self._remark(
                f"{file} has {plural(len(wide), 'row')} of over {width} columns (first at line "
                f'{some(wide[:5])}). If a sentence holds the separator, put it in "quotes".'
            )

    def _names_sides(self, fields: list[str]) -> bool:
        named = [column for column in self.columns or () if isinstance(column, str)]
        if named and len(self.files) == 1:
            return all(headers.place_of(name, fields) is not None for name in named)
        trained = {name.casefold() for name in self.trained_on or ()}
        return headers.is_header(fields) or (
            len(trained) == 2 and trained <= {name.casefold() for name in fields}
        )

    def _header_among(self, rows: list[Row]) -> int | None:
        """Return the header's place. Above it may stand a title, or notes and an empty row."""
        full = [n for n, (_, row) in enumerate(rows) if sum(map(bool, row)) > 1][:_TITLE_LINES]
        if not full or self.header is False:
            return None
        named = len(self.files) == 1 and any(isinstance(c, str) for c in self.columns or ())
        for place in full:
            wider = all(len(row) < len(rows[place][1]) for _, row in rows[:place])
            apart = place == full[0] or named or wider or not any(rows[place - 1][1])
            if apart and self._names_sides(rows[place][1]):
                return place
        return full[0] if self.header or named else None

    def _remark_on_header(self, rows: list[Row]) -> None:
        *above, (number, names) = rows
        direction = "{} is the source and {} the target".format(*self.sides) if self.sides else ""
        title = ", and what is above it as a title" if any(any(row) for _, row in above) else ""
        self._remark(
            f"{self.files[0]}, line {number}, is left out as a header{title}: "
            f"{direction or some(names)}."
            + (" If it is a pair, set data.header=false." if self.header is None else ""),
            logging.INFO,
        )

    def _doubt_first_pair(self, pairs: list[tuple[int, str, str]]) -> None:
        if self.header is not None or not (pairs := [pair for pair in pairs if all(pair)]):
            return
        sentences = sum(" " in source for _, source, _ in pairs[1:]) * 2 > len(pairs) - 1
        number, *first = pairs[0]
        labels = sentences and all(re.fullmatch(r"[\w-]+", text) for text in first)
        named = any(map(headers.is_side, first)) or all(map(headers.mentions_side, first))
        if first[0] != first[1] and (labels or named):
            self._remark(
                f"{self.files[0]}, line {number}, is taken for a pair: {first}. "
                "If it is a header, set data.header=true; data.header=false ends this warning."
            )
        elif later := [n for n, *pair in pairs[:_TITLE_LINES] if headers.is_header(pair)]:
            self._remark(
                f"{self.files[0]}, line {later[0]}, is taken for a pair, since pairs stand above "
                "it. If it is a header, remove the lines above it."
            )

    def _set_sides(self, sides: list[str] | None) -> None:
        self.sides = sides
        for ours, theirs in zip(sides or (), self.trained_on or (), strict=False):
            if None not in (codes := {headers.language(ours), headers.language(theirs)}) and (
                len(codes) > 1
            ):
                self._remark(
                    f"{self.files[0]} is read from {' to '.join(sides or ())}, but the model is "
                    f"trained from {' to '.join(self.trained_on or ())}. Check the files' order "
                    "and data.columns."
                )
                return

    def _places(self, names: list[str], start: list[Row]) -> list[int]:
        asked = [self._place(column, names) for column in self.columns or ()]
        trained = [headers.place_of(name, names) for name in self.trained_on or ()]
        found = [place for place in trained if place is not None]
        # A number is shared by all the sets, and means the column that it meant in training.
        numbered = all(isinstance(column, int) for column in self.columns or ())
        if len(set(found)) == 2 and numbered and set(asked) <= set(found):
            return found
        if asked:
            return asked
        sides = [number for number, name in enumerate(names) if headers.is_side(name)]
        if len(sides) > 2:
            raise UsageError(
                f"{self.files[0]} has the columns {names}. Choose two: data.columns=[SOURCE,TARGET]"
            )
        places = sides if len(sides) == 2 else [0, 1]
        if names and headers.is_reversed(*(names[place] for place in places)):
            places.reverse()
        for place in places:
            if _holds_ids(_column(start, place)):
                raise UsageError(
                    f"Column {place + 1} of {self.files[0]} holds numbers or ids, not sentences. "
                    "Choose the source's and the target's, as in data.columns=[2,3]."
                )
        if len(sides) == 2 and not headers.go_together(*(names[place] for place in places)):
            self._doubt_columns(names, places, start)
        return places

    def _doubt_columns(self, names: list[str], places: list[int], start: list[Row]) -> None:
        columns = [_column(start, place) for place in range(len(names))]
        spaces = [sum(cell.count(" ") for cell in column) for column in columns]
        if others := [n for n, x in enumerate(columns) if n not in places and not _holds_ids(x)]:
            other = max(others, key=spaces.__getitem__)
            doubt = (
                f"{self.files[0]} has the source {names[places[0]]!r} and the target "
                f"{names[places[1]]!r} by their names, but {names[other]!r} may be one of the two. "
                "Choose them: data.columns=[SOURCE,TARGET]"
            )
            # A language may be written without spaces, but a `source` with none holds tags.
            if spaces[other] and any(not (spaces[n] or headers.language(names[n])) for n in places):
                raise UsageError(doubt)
            self._remark(doubt)

    def _place(self, column: int | str, names: list[str]) -> int:
        place = column - 1 if isinstance(column, int) else headers.place_of(column, names)
        if place is None or place < 0 or place >= len(names) > 0:
            header = f"its header is {names}" if names else "no header with that name was found"
            raise UsageError(
                f"{self.files[0]} has no single column {column!r}: {header}. Correct data.columns, "
                "which takes names, or numbers from 1."
            )
        return place


def _column(rows: list[Row], place: int) -> list[str]:
    return [fields[place] for _, fields in rows if len(fields) > place and fields[place]]


def _holds_ids(cells: list[str]) -> bool:
    return len(cells) > 1 and all(re.fullmatch(r"[\d.,]+|[A-Za-z_-]*\d+", cell) for cell in cells)
