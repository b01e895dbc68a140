"""Flat files of token ids: nanoGPT's and Megatron's .bin, llm.c's with a header, and .npy."""

import hashlib
import io
from pathlib import Path

import numpy as np

from hvdtrain import UsageError
from hvdtrain.data.formats.finding import File
from hvdtrain.data.formats.index import Index, Shard
from hvdtrain.data.formats.text_files import suffix

FLAT = (".bin", ".npy")
_SAMPLE = 2**16
# llm.c's header is 256 int32: a date, a version, the number of tokens, and zeros.
_HEADER, _DATES = 1024, range(20_200_000, 21_000_000)


def narrowest(ids: int) -> str:
    return "uint16" if ids <= 2**16 else "uint32"


class TokenFile(Shard):
    """`dtype` is for a file that has no header. By default it is the narrowest that fits `ids`."""

    def __init__(self, path: File, ids: int, dtype: str | None) -> None:
        super().__init__(path, ("tokens", ids, dtype))
        self._ids, self._dtype = ids, dtype

    def quick_index(self) -> Index:
        start, end = (self._bytes(at) for at in (0, max(0, self.size - _SAMPLE)))
        if self.path.name.endswith(".gz") or start.startswith((b"PK\x03\x04", b"version https")):
            raise UsageError(
                f"{self.path} is an archive or a Git LFS pointer, not token ids. Unpack it, or run "
                "git lfs pull."
            )
        offset, dtype = self._npy(start) if suffix(self.path.name) == ".npy" else self._bin(start)
        if (self.size - offset) % dtype.itemsize:
            raise UsageError(
                f"{self.path} does not hold a whole number of {dtype} tokens. Copy it again, or "
                "set data.train.dtype."
            )
        sample = np.frombuffer(start[offset : len(start) - (len(start) - offset) % 8], dtype)
        check_ids(sample, self._ids, self.path)
        if len(sample) >= 8 and sample.any() and np.mean(sample[1::2] <= 1) > 0.99 and not offset:
            wider = "uint32" if dtype.itemsize == 2 and sample[2::4].any() else "int64"
            raise UsageError(
                f"Every second token of {self.path} is 0 when it is read as {dtype}. Set "
                f"data.train.dtype={wider}."
            )
        digest = hashlib.sha256(start + end).hexdigest()
        notes = {"offset": offset, "dtype": dtype.str, "bytes": self.size - offset}
        return [], {**notes, "digest": digest, "counts": {}, "remarks": {}}

    def _bin(self, start: bytes) -> tuple[int, np.dtype]:
        date, _, count, zero = np.frombuffer(start[:16].ljust(16, b"\0"), "<i4").tolist()
        if date not in _DATES or zero or any(start[16:_HEADER]):
            return 0, np.dtype(self._dtype or narrowest(self._ids))
        if self.size - _HEADER not in (2 * count, 4 * count):
            raise UsageError(f"{self.path} lacks some of its {count:,} tokens. Copy it again.")
        return _HEADER, np.dtype("<u2" if self.size - _HEADER == 2 * count else "<u4")

    def _npy(self, start: bytes) -> tuple[int, np.dtype]:
        stream, npy = io.BytesIO(start), np.lib.format
        try:
            is_first = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = read(stream)
        except ValueError as error:
            raise UsageError(
                f"{self.path} has no .npy header ({error}). If it is flat, rename it to .bin."
            ) from error
        if len(shape) != 1 or dtype.kind not in "iu":
            raise UsageError(
                f"{self.path} holds {dtype} of the shape {shape}. Save the ids as a "
                "one-dimensional array of integers."
            )
        if self.size - stream.tell() != shape[0] * dtype.itemsize:
            raise UsageError(f"{self.path} lacks some of its {shape[0]:,} tokens. Copy it again.")
        return stream.tell(), dtype

    def _bytes(self, at: int) -> bytes:
        return (
            self.read(at, _SAMPLE) if isinstance(self.path, Path) else self.path.read(at, _SAMPLE)
        )


def check_ids(ids: np.ndarray, count: int, where: object) -> None:
    if len(ids) and not 0 <= ids.min() <= ids.max() < count:
        raise UsageError(
            f"{where} has the token {ids.min() if ids.min() < 0 else ids.max()}, read as "
            f"{ids.dtype}, but the tokenizer has only {count:,} ids. Set data.train.tokenizer to "
            "the one that made the file, or data.train.dtype."
        )
