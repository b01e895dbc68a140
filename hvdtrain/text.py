"""Phrases that several messages share."""

import difflib
import fnmatch
import itertools
from collections.abc import Collection, Iterable


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ' Did you mean X?' for the nearest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def names_within(names: Collection[str], part: str) -> list[str]:
    """Return the dotted names that `part`, which may be a glob, is or lies above."""
    return fnmatch.filter(names, part) + fnmatch.filter(names, f"{part}.*")


def spans(numbers: Iterable[int]) -> str:
    """Write 0, 1, 2, 5 as '0-2, 5'."""
    parts = []
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        values = [value for _, value in run]
        parts.append(f"{values[0]}-{values[-1]}" if len(values) > 1 else str(values[0]))
    return ", ".join(parts)


def name_ranks(ranks: Iterable[int], hosts: list[str]) -> str:
    """Write 'ranks 8-15 (server3)', given the host of every rank."""
    ranks = sorted(ranks)
    where = ", ".join(dict.fromkeys(hosts[rank] for rank in ranks))
    return f"rank{'s' if len(ranks) > 1 else ''} {spans(ranks)} ({where})"


def plural(count: int, noun: str) -> str:
    ending = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def some(items: Iterable[object], most: int = 8) -> str:
    """List the first few items, and count the rest."""
    items = list(items)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def duration(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.3g} s"


def table(rows: list[list[str]]) -> str:
    """Set rows in columns, flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)


def byte_size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1e3:.0f} kB"


def clipped(text: str, most: int = 16_000) -> str:
    """Leave out the middle of each very long line, and then of the whole."""

    def cut(part: str, limit: int) -> str:
        if (extra := len(part) - limit) <= 100:
            return part
        return f"{part[: limit // 2]} [{extra:,} characters left out] {part[-limit // 2 :]}"

    return cut("\n".join(cut(line, 4000) for line in text.split("\n")), most)
