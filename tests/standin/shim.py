"""The functions of shim.cpp."""

import contextlib
import ctypes
import os

# PyDLL keeps the GIL, which saves a switch of threads at every operation.
_library = ctypes.PyDLL(os.environ["STANDIN_SHIM"])
for _function in (_library.relabel_tensor, _library.relabel_storage, _library.relabel_generator):
    _function.argtypes = [ctypes.c_void_p, ctypes.c_bool]
_library.pin.argtypes, _library.unpin.argtypes = (
    [ctypes.c_void_p, ctypes.c_size_t],
    [ctypes.c_void_p],
)

pin, unpin = _library.pin, _library.unpin
GPUS = int(os.environ["STANDIN_GPUS"])
chosen = 0


def choose_device(index):
    global chosen
    chosen = index
    _library.choose_device(index, GPUS)


def relabel(tensors, on_gpu):
    for tensor in tensors:
        _library.relabel_tensor(tensor._cdata, on_gpu)


def resize_storage(storage, size, resize):
    on_gpu = storage.device.type == "cuda"
    if on_gpu:
        _library.relabel_storage(storage._cdata, False)
    resize(storage, size)
    if on_gpu:
        _library.relabel_storage(storage._cdata, True)
    return storage


def relabel_generator(generator, on_gpu):
    _library.relabel_generator(generator._cdata, on_gpu)


@contextlib.contextmanager
def on_host(tensors):
    """Let the CPU's kernels take these device tensors for the length of a block."""
    relabel(tensors, False)
    try:
        yield
    finally:
        relabel(tensors, True)
