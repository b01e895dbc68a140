"""A launched test job's Python imports this at start-up. It changes torch and Horovod as they load.

With $STANDIN_GPUS it adds the stand-in GPU. With $QUICK_START it leaves out the guards that keep
torch.compile away from optimizers: they import the compiler, which is a third of a rank's start.
"""

import importlib
import importlib.machinery
import os
import sys


def add_standin(part):
    def around(execute, module):
        importlib.import_module("standin.shim")  # first, as torch looks for CUDA hooks only once
        execute(module)
        importlib.import_module(f"standin.{part}").install(module)

    return around


def replace(name, replacement):
    def around(execute, module):
        execute(module)
        setattr(module, name, replacement)

    return around


def unguarded(function=None, recursive=True):
    return function or unguarded


AROUND = {}
if "STANDIN_GPUS" in os.environ:
    AROUND |= {"torch": add_standin("runtime"), "horovod.torch": add_standin("nccl")}
if os.environ.get("QUICK_START"):
    AROUND["torch._compile"] = replace("_disable_dynamo", unguarded)
    AROUND["torch.optim.optimizer"] = replace(
        "_use_grad_for_differentiable", lambda step: sys.modules["torch"].no_grad()(step)
    )


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in AROUND or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: AROUND[name](execute, module)
        return spec


sys.meta_path.insert(0, Finder)
