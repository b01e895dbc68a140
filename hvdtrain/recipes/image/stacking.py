"""Stack a microbatch's images where they cost least to hand from a loader worker to its rank."""

import contextlib
import os

import torch
from torch.utils.data import get_worker_info


def stacked(images: list[torch.Tensor]) -> torch.Tensor:
    """Return `torch.stack(images)`. A worker's is in shared memory, so sending copies nothing."""
    if get_worker_info() is None:
        return torch.stack(images)
    first = images[0]
    if all(each.dtype == first.dtype and each.is_cpu and not each.requires_grad for each in images):
        # Some builds of Python lack memfd_create, and torch may rename its function.
        with contextlib.suppress(AttributeError, OSError):
            return _in_shared_memory(images)
    return torch.stack(images)


def _in_shared_memory(images: list[torch.Tensor]) -> torch.Tensor:
    """Writing a file takes half the time of filling its mapping, page fault by page fault."""
    with open(os.memfd_create("images"), "wb") as file:
        for image in images:
            file.write(image.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        # As torch maps a tensor that another process has sent. It keeps a descriptor of its own.
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), file.tell())  # type: ignore[attr-defined]
    return torch.empty(0, dtype=images[0].dtype).set_(storage).view(len(images), *images[0].shape)
