"""WebDataset shards: tar files in which neighbours that differ in suffix alone are a sample."""

import itertools
import os
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

from hvdtrain.data.formats.index import CorruptError


def has_header(start: bytes) -> bool:
    return start[257:262] == b"ustar"


def samples(file: BinaryIO) -> Iterator[tuple[str, dict[str, tuple[int, int]]]]:
    """Yield each sample's key, and the offset and length of its files by lower-case suffix."""
    for key, parts in itertools.groupby(_members(file), lambda member: member[0]):
        yield key, {suffix: place for _, suffix, place in parts}


def _members(file: BinaryIO) -> Iterator[tuple[str, str, tuple[int, int]]]:
    size, end = os.fstat(file.fileno()).st_size, 0
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if member.offset_data + member.size > size:
                    raise CorruptError(member.offset, "it is cut short")
                end = archive.offset
                folder, name = os.path.split(member.name)
                stem, _, suffix = name.partition(".")
                if member.isfile() and stem and suffix and "__MACOSX" not in folder:
                    yield (
                        os.path.join(folder, stem),
                        suffix.lower(),
                        (member.offset_data, member.size),
                    )
    except tarfile.TarError as error:
        raise CorruptError(end, f"it is not a whole tar file ({error})") from None
    # tarfile takes a damaged header, or none, for the end of the archive.
    closing = os.pread(file.fileno(), 1024, end)
    if closing != bytes(1024):
        raise CorruptError(
            end,
            "a header is corrupt"
            if any(closing[:512]) and len(closing) >= 512
            else "it is cut short",
        )
