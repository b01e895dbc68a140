"""safetensors files that are larger than a rank's memory, a tensor at a time."""

import ctypes
import functools
import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous().view(-1)
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


class TensorFile:
    """Writes a file's header at once, and its tensors as they come. The library needs them all.

    `outline` has something with a `shape` and a `dtype` for each name.
    """

    def __init__(self, path: Path, outline: Mapping[str, Any]) -> None:
        self._path, self._entries, end = path, {}, 0
        # The widest types first, so that each tensor is aligned when the file is mapped.
        for name, each in sorted(outline.items(), key=lambda item: -item[1].dtype.itemsize):
            start, end = end, end + math.prod(each.shape) * each.dtype.itemsize
            entry = {"dtype": _type_name(each.dtype), "shape": list(each.shape)}
            self._entries[name] = {**entry, "data_offsets": [start, end]}
        header = json.dumps({"__metadata__": {"format": "pt"}, **self._entries}).encode()
        header += b" " * (-len(header) % 8)
        self._start = path.write_bytes(len(header).to_bytes(8, "little") + header)

    def write(self, name: str, tensor: Tensor) -> None:
        entry: Any = self._entries[name]
        with self._path.open("r+b") as file:
            file.seek(self._start + entry["data_offsets"][0])
            file.write(as_bytes(tensor).cpu().numpy().data)


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    content = save({"x": torch.empty(1, dtype=dtype)})
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["x"]["dtype"]


def drop_pages(tensor: Tensor) -> None:
    """Give back the memory of a tensor that is mapped from a file, and was never written to.

    Its values stay, since they are read again when needed. Any other tensor is left alone.
    """
    if tensor.nbytes < 2**20 or not tensor.is_cpu or not tensor.is_contiguous():
        return
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        low, high = (int(each, 16) for each in addresses.split(b"-"))
        if low <= start and end <= high and inode != b"0":
            start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
