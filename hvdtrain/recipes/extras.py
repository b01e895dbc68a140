"""Import an optional library, or say how to get it."""

import importlib
from typing import Any

from hvdtrain import UsageError


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise UsageError(
            f"This needs {package}, which is not installed. It is part of hvdtrain's {extra} "
            f"extra. Run: pip install {package}"
        ) from error
