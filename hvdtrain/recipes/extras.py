"""Import an optional library, or say how to get it."""

import importlib
from typing import Any

from hvdtrain import UsageError


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = module.partition(".")[0]
        package = name.replace("_", "-")
        if not (isinstance(error, ModuleNotFoundError) and error.name in (name, module)):
            raise UsageError(
                f"{package} is installed, but does not load ({error}). Install hvdtrain's {extra} "
                "extra again, which chooses versions that work together."
            ) from error
        raise UsageError(
            f"This needs {package}, which is not installed. It is part of hvdtrain's {extra} "
            f"extra. Run: pip install {package}"
        ) from error
