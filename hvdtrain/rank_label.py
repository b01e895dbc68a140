"""Say which rank printed a line. Rank 0's lines are the job's own, and have no label."""

import contextlib
import io
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

LABEL = re.compile(r"\[rank \d+\] ")


class _Labelled:
    """A text stream that starts each line with the rank."""

    def __init__(self, stream: TextIO, rank: int) -> None:
        self.unlabelled, self.rank, self._at_start = stream, rank, True

    def write(self, text: str) -> int:
        for piece in re.findall(r"[^\r\n]*[\r\n]|[^\r\n]+", text):
            needs_label = self._at_start and piece not in "\r\n"
            self._at_start = piece[-1] in "\r\n"
            self.unlabelled.write(f"[rank {self.rank}] {piece}" if needs_label else piece)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unlabelled, name)


def unlabelled(stream: TextIO) -> TextIO:
    return stream.unlabelled if isinstance(stream, _Labelled) else stream


def labelled_rank() -> int:
    """Return the rank whose label this process's lines have, or 0."""
    return sys.stdout.rank if isinstance(sys.stdout, _Labelled) else 0


def write_whole_lines() -> None:
    """Keep two ranks' prints from mixing within a line, and a pipe from delaying them."""
    for stream in map(unlabelled, (sys.stdout, sys.stderr)):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


def label_output(rank: int) -> None:
    """From now on, label what Python code prints. Native code writes past this."""
    if rank:
        write_whole_lines()
        sys.stdout = _Labelled(unlabelled(sys.stdout), rank)
        sys.stderr = _Labelled(unlabelled(sys.stderr), rank)


@contextlib.contextmanager
def labelled_output(rank: int) -> Iterator[None]:
    before = sys.stdout, sys.stderr
    label_output(rank)
    try:
        yield
    finally:
        if rank:
            sys.stdout, sys.stderr = before
