"""Read text files as people save them: any BOM, CRLF, gzip. Only a line feed ends a line."""

import codecs
import gzip
import io
import re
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
# What people mistake for text, by its first bytes. They only word the message.
_BINARY: dict[bytes | tuple[bytes, ...], str] = {
    b"PAR1": "a Parquet table. Export its rows as JSON lines or CSV",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow table. Export its rows as JSON lines or CSV",
    (b"PK\3\4", b"\xd0\xcf\x11\xe0"): "a zip or office file. Unpack it, or save it as CSV or text",
    (b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed, and not with gzip. Unpack it",
    (b"RIFF", b"fLaC", b"OggS", b"ID3"): "audio, such as WAV, or other media. Name a text file",
    (b"%PDF", b"\x89PNG", b"\xff\xd8\xff"): "a PDF or an image. Name a text file",
}
_LFS_POINTER = "version https://git-lfs.github.com/spec/"


def suffix(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def read_lines(path: str | Path, encoding: str = "utf-8") -> Iterator[str]:
    """Yield a file's lines without their ends. A byte order mark overrules `encoding`."""
    number = 0
    try:
        with _open_bytes(Path(path).expanduser()) as raw:
            start = raw.peek(8)  # type: ignore[attr-defined]
            encoding = _marked(start, encoding)
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="\n")  # type: ignore[type-var]
            while line := text.readline(LONGEST_LINE):
                number += 1
                if fault := _fault(line, number, encoding):
                    raise UsageError(_binary(path, start) or f"{path}, line {number}, {fault}")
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
    content = b""
    try:
        with _open_bytes(Path(path).expanduser()) as raw:
            content = raw.read()
        text = content.decode(_marked(content, encoding)).lstrip("\ufeff")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError, LookupError) as error:
        raise UsageError(
            _binary(path, content)
            or f"{path} is not whole {encoding} text ({error}). Save it again, as UTF-8."
        ) from error
    if "\0" in text or text.startswith(_LFS_POINTER):
        raise UsageError(_binary(path, content) or f"{path} {_fault(text, 1, encoding)}")
    return text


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
    if "\0" in line:
        # In UTF-16, ASCII is every other byte.
        if re.search("([ -~]\0){3}|^([ -~]\0)+\n|^(\0[ -~])+\0\n", line[:80]):
            return "has NUL bytes. If it is UTF-16, save it as UTF-8 or set encoding=utf-16-le."
        return "has NUL bytes, so it is binary data or is damaged. Name a file of UTF-8 text."
    if number == 1 and line.startswith(_LFS_POINTER):
        return "is a Git LFS pointer, not the data. Fetch that with: git lfs pull"
    if number == 1 and not line.endswith("\n") and "\r" in line.rstrip("\r"):
        return "has carriage returns and no line feed. Save it with LF or CRLF line ends."
    if len(line) == LONGEST_LINE:
        return f"is over the limit of {LONGEST_LINE:,} characters. Split it."
    try:
        line.isascii() or line.encode()
    except UnicodeEncodeError:
        return f"is not {encoding} text. Save it as UTF-8, or give its data set encoding=cp1252."
    return None


def _binary(path: str | Path, start: bytes) -> str | None:
    kind = next((kind for magic, kind in _BINARY.items() if start.startswith(magic)), None)
    if not kind and suffix(path) in (".bin", ".npy", ".pt", ".pkl", ".model", ".ark"):
        kind = "binary data, such as token ids or a model. Name the text that it was made from"
    return kind and f"{path} is not text: it is {kind}."
