"""Import an optional library, or say how to get it."""

import importlib
from typing import Any

from hvdtrain import UsageError


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs {module}, which is in hvdtrain's {extra} extra. Run: pip install {module}"
        ) from error
