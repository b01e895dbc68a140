"""Read text files as people save them: any BOM, CRLF, gzip. Only a line feed ends a line."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from hvdtrain.errors import UsageError

LONGEST_LINE = 2**20
# UTF-32's marks first: the little-endian one starts like UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# These only word the message about a file that has failed as text.
_BINARY = {
    ".parquet": "a Parquet table. Export its rows as JSON lines or CSV",
    ".arrow .xlsx .xls .ods": "a binary table. Export its rows as JSON lines or CSV",
    ".zip .bz2 .xz .zst": "compressed, and not with gzip. Unpack it",
    ".wav .flac .ogg .mp3": "audio. Name a text file",
    ".bin .npy .pt .pkl": "binary data, such as token ids. Name the text that it was made from",
}
_LFS_POINTER = "version https://git-lfs.github.com/spec/"


def suffix(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def read_lines(
    path: str | Path, encoding: str | None = None, longest: int = LONGEST_LINE
) -> Iterator[str]:
    """Yield a file's lines without their ends. A byte order mark overrules `encoding`.

    Without `encoding` it is UTF-8, and no message advises a key that the caller lacks.
    """
    remedy = ", or give its dataset encoding=cp1252" if encoding else ""
    number = 0
    try:
        with _open_bytes(Path(path).expanduser()) as raw:
            encoding = _marked(raw.peek(4), encoding or "utf-8")  # type: ignore[attr-defined]
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="\n")  # type: ignore[type-var]
            while line := text.readline(longest):
                number += 1
                if fault := _fault(line, number, longest, encoding, remedy):
                    raise UsageError(_binary(path) or f"{path}, line {number}, {fault}")
                # Files joined with cat have a mark at the start of each part.
                yield line.rstrip("\r\n").lstrip("\ufeff")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UsageError(
            f"{path} is damaged after line {number} ({error}). Copy it again."
        ) from error
    except LookupError as error:
        raise UsageError(f"encoding={encoding} is not known. Try utf-8 or cp1252.") from error


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """Return a whole file, for formats such as JSON whose lines may be of any length."""
    return "\n".join(read_lines(path, encoding, longest=-1))


# This and _open_bytes stay because each library changes what some file reads as. xopen trusts the
# suffix, and takes text that starts "BZh" for bzip2. webencodings lacks UTF-32, and reads latin1 as
# cp1252. charset-normalizer takes "+/v8" for a UTF-7 mark, and may overrule `encoding`.
def _marked(start: bytes, otherwise: str) -> str:
    return next((name for mark, name in _MARKS if start.startswith(mark)), otherwise)


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = path.is_file() and file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if compressed else path.open("rb")  # type: ignore[return-value]


def _fault(line: str, number: int, longest: int, encoding: str, remedy: str) -> str | None:
    if "\0" in line:
        return "has NUL bytes, so it is binary data, or UTF-16 with no BOM. Save it as UTF-8 text."
    if number == 1 and line.startswith(_LFS_POINTER):
        return "is a Git LFS pointer, not the data. Fetch that with: git lfs pull"
    if number == 1 and not line.endswith("\n") and "\r" in line.rstrip("\r"):
        return "has carriage returns and no line feed. Save it with LF or CRLF line ends."
    if len(line) == longest:
        return f"is over the limit of {longest:,} characters. Split the line."
    try:
        line.isascii() or line.encode()
    except UnicodeEncodeError:
        return f"is not {encoding} text. Save it as UTF-8{remedy}."
    return None


def _binary(path: str | Path) -> str | None:
    kind = next((kind for ends, kind in _BINARY.items() if suffix(path) in ends.split()), None)
    return kind and f"{path} is not text: it is {kind}."
