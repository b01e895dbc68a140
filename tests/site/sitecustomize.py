"""Test jobs and `make check` import this at start-up. It changes torch and Horovod as they load.

With $STANDIN_GPUS it adds the stand-in GPU. With $QUICK_START it halves a rank's start by leaving
out what only torch.compile needs: the guards that keep it away from optimizers, which import the
whole compiler, and its shape rules and exporter, until something asks for them.
"""

import functools
import gc
import importlib
import importlib.machinery
import os
import sys

# Each is a function of (execute, module), and runs in place of the module's own code.
WRAPPERS = {}
postponed = {}


def add_standin(part):
    def wrapper(execute, module):
        importlib.import_module("standin.shim")  # first, as torch looks for CUDA hooks only once
        execute(module)
        importlib.import_module(f"standin.{part}").install(module)

    return wrapper


def replace(name, replacement):
    def wrapper(execute, module):
        execute(module)
        setattr(module, name, replacement)

    return wrapper


def unguarded(function=None, recursive=True):
    return function or unguarded


def quick_torch(execute, module):
    gc.disable()  # as a rank does; this extends it to commands, scripts and fork servers
    execute(module)
    if hasattr(module._C, "_set_generator_metaclass"):  # a postponed module would have called it
        module._C._set_generator_metaclass(sys.modules["torch._opaque_base"].OpaqueBaseMeta)
    gc.freeze()
    gc.enable()


def postpone(execute, module):
    def get(name):
        if name.startswith("__"):
            raise AttributeError(name)
        load_postponed()
        return getattr(module, name)

    module.__getattr__, postponed[module] = get, execute


def load_postponed():
    while postponed:
        module = next(iter(postponed))
        del module.__getattr__
        postponed.pop(module)(module)


def wrap(name, wrapper):
    WRAPPERS.setdefault(name, []).append(wrapper)


if os.environ.get("QUICK_START"):
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads spin while they start
    wrap("torch", quick_torch)
    wrap("torch.export", postpone)
    wrap("torch._meta_registrations", postpone)
    # Looking for a DTensor in assert_close would import the shape rules.
    wrap("torch.testing._comparison", replace("_HAS_DTENSOR", False))
    wrap("torch._compile", replace("_disable_dynamo", unguarded))
    wrap(
        "torch.optim.optimizer",
        replace("_use_grad_for_differentiable", lambda step: sys.modules["torch"].no_grad()(step)),
    )
# Last, so that the stand-in meets a torch that is ready for use.
if "STANDIN_GPUS" in os.environ:
    wrap("torch", add_standin("runtime"))
    wrap("horovod.torch", add_standin("nccl"))


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch._dynamo" or name.startswith("torch.export."):
            load_postponed()
        spec = name in WRAPPERS and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        for wrapper in WRAPPERS[name]:
            spec.loader.exec_module = functools.partial(wrapper, spec.loader.exec_module)
        return spec


sys.meta_path.insert(0, Finder)
