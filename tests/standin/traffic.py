"""What the host gives the device: kernel launches, and copies from memory that is not pinned.

A launch is an operation that has a kernel of its own and touches an element. Copies count, and
views and allocations do not. A recurrent layer counts once in each pass, whatever cuDNN does in it.
"""

import collections

# How often each operation has been launched so far.
launches = collections.Counter()
# The shape of each tensor that has gone to the device from unpinned memory.
unpinned = []

_FREE = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "_local_scalar_dense"}


def note(name, args, tensors):
    """`tensors` are what an operation has made, or if nothing, what it was given."""
    if name in _FREE or not any(tensor.numel() for tensor in tensors):
        return
    if name == "copy_":
        target, source = args[:2]
        if target.is_cuda and source.is_cuda and target.data_ptr() == source.data_ptr():
            return
        if not source.is_cuda and not source.is_pinned():
            unpinned.append(tuple(source.shape))
    launches[name] += 1


def note_layer(name, output):
    launches[name] += 1
    if output.requires_grad:
        output.grad_fn.register_prehook(lambda _: launches.update([f"{name}_backward"]))
