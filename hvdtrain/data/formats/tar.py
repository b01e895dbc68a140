"""WebDataset shards: tar files in which neighbours that differ in suffix alone are a sample."""

import itertools
import os
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

from hvdtrain.data.formats.index import CorruptError

# The offset and length of a sample's files, by lower-case suffix.
Parts = dict[str, tuple[int, int]]


def has_header(start: bytes) -> bool:
    return start[257:262] == b"ustar"


def samples(file: BinaryIO) -> Iterator[tuple[str, Parts]]:
    """Yield each sample's key, which ends at a name's first dot, and its files."""
    named = ((*_split(member.name), member) for member in _members(file))
    for key, group in itertools.groupby(named, lambda entry: entry[0]):
        parts: Parts = {}
        for _, suffix, member in group:
            if suffix in parts:
                raise LookupError(
                    f"{member.name} at offset {member.offset} repeats the name of a file before "
                    "it. Give each sample a name of its own."
                )
            parts[suffix] = (member.offset_data, member.size)
        yield key, parts


def _split(path: str) -> tuple[str, str]:
    folder, name = os.path.split(path)
    stem, _, suffix = name.partition(".")
    return os.path.join(folder, stem), suffix.lower()


def _members(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    for member in _joined_archives(file):
        hidden = os.path.basename(member.name).startswith(".") or "__MACOSX" in member.name
        if hidden or member.isdir():
            continue
        if not member.isfile() or member.issparse():
            raise LookupError(
                f"{member.name} at offset {member.offset} is a link or other special entry, whose "
                "content is not there. Write the shard with tar --dereference --hard-dereference, "
                "and without --sparse."
            )
        yield member


def _joined_archives(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """Read on past an archive's end, since `cat a.tar b.tar` holds two."""
    size, end = os.fstat(file.fileno()).st_size, 0
    while True:
        try:
            file.seek(end)
            with tarfile.open(fileobj=file, mode="r:") as archive:
                for member in archive:
                    if member.offset_data + member.size > size and not member.issparse():
                        raise CorruptError(member.offset, "it is cut short")
                    end = archive.offset
                    yield member
        except tarfile.TarError as error:
            raise CorruptError(end, f"it is not a whole tar file ({error})") from None
        # tarfile takes a damaged header, or none, for the end of the archive.
        closing = os.pread(file.fileno(), 1024, end)
        if closing != bytes(1024):
            corrupt = any(closing[:512]) and len(closing) >= 512
            raise CorruptError(end, "a header is corrupt" if corrupt else "it is cut short")
        while (block := os.pread(file.fileno(), 512, end)) == bytes(512):
            end += 512
        if not any(block):
            return
