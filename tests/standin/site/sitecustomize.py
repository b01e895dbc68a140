"""Python imports this at start-up. It adds the stand-in to torch and Horovod as they load."""

import importlib
import importlib.machinery
import sys

# The module to import before each, and the one after. torch looks for its CUDA hooks only once.
AROUND = {"torch": ("shim", "runtime"), "horovod.torch": ("shim", "nccl")}


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in AROUND or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute, (before, after) = spec.loader.exec_module, AROUND[name]

        def exec_module(module):
            importlib.import_module(f"standin.{before}")
            execute(module)
            importlib.import_module(f"standin.{after}").install(module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder)
