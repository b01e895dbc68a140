"""Kaldi's tables, of which LibriSpeech's transcripts are one: an id, and the rest of the line."""

from pathlib import Path

from hvdtrain import UsageError
from hvdtrain.data.formats.text_files import read_lines


def read_table(path: str | Path, encoding: str) -> dict[str, tuple[int, str]]:
    """Return each id's line number and value."""
    table: dict[str, tuple[int, str]] = {}
    for number, line in enumerate(read_lines(path, encoding), 1):
        if fields := line.split(maxsplit=1):
            value = "".join(fields[1:]).strip()
            first, earlier = table.setdefault(fields[0], (number, value))
            if earlier != value:
                raise UsageError(
                    f"{path}, lines {first} and {number}, both have the id {fields[0]}. Keep one."
                )
    return table
